"""Generate a model's own part of the host side: its checks, its choice of variant, and its state's shapes.

It is C that fills in `c/description.h`. Users' names reach it only as escaped bytes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.requirements import Formula, Requirements
from apollo_tvm.runtime.signature import Kept
from apollo_tvm.runtime.toolchain import compile_c, link_objects

ARITHMETIC = """
typedef __int128 Wide;
static Wide quotient(Wide a, Wide b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static Wide least(Wide a, Wide b) { return a < b ? a : b; }
"""
_FIRST_NUMBER, _SECOND_NUMBER, _ALL_SIZES = "\\001", "\\002", "\\003"  # as C spells them


@dataclass(frozen=True)
class Placed:
    """A program, and where its parts are in an export."""

    program: Program
    library: str = ""
    bytecode: int = 0
    weights: Sequence[int] = ()


def description_of(program: Program) -> bytes:
    """The library for a program that Python opens."""
    return program.description or describe([Placed(each) for each in (*program.variants, program)])


def describe(variants: Sequence[Placed], size: int = 0, checksums: Sequence[int] = ()) -> bytes:
    """The library for some variants. `size` and `checksums` are those of an export's files."""
    program = next(each.program for each in variants if not each.program.when)
    inputs, outputs, state = program.signature.inputs, program.signature.outputs, program.signature.state
    named = [each for each in state if each.name]
    fields = [
        *map(len, (inputs, outputs, variants, state)),
        size,
        c_table("apollo_port", ([_text(each.name), *_type(each.dtype, each.shape or ())] for each in inputs)),
        c_table("apollo_port", ([_text(name)] for name in outputs)),
        c_table("Variant", (_variant(*each) for each in enumerate(variants))),
        c_table(
            "Kept", ([_text(k.dtype), len(k.shape), -1 if k.counter is None else k.counter] for k in state)
        ),
        "first_shapes",
        _text(program.release),
        c_table("uint64_t", ([f"{each}u"] for each in checksums)),
        c_table(
            "Named",
            ([_text(k.name), *_type(k.dtype, k.shape), -1 if k.axis is None else k.axis] for k in named),
        ),
        len(named),
        int(bool(program.release)),
    ]
    functions = [
        *(line for n, each in enumerate(variants) for line in _tests(n, each.program)),
        *_first_shapes(state),
    ]
    whole = f"const Description apollo_description = {{DESCRIPTION_VERSION, {', '.join(map(str, fields))}}};"
    source = "\n".join(['#include "description.h"', ARITHMETIC, *functions, whole])
    return link_objects([compile_c(source, program.machine.system, "-w")], program.machine.system)


def _tests(number: int, program: Program) -> Iterator[str]:
    names = [each.name for each in (*program.signature.inputs, *program.signature.state)]  # type: ignore[attr-defined]
    yield f"static const char* check{number}(const apollo_tensor* inputs, Wording worded) {{"
    yield from _checks(program.requirements, names)
    yield f"return 0; }}\nstatic int fits{number}(const apollo_tensor* inputs) {{"
    for n, axis, value in program.when:
        if axis is None:  # a flag without an element is left to a check
            yield f"for (int a = 0; a < inputs[{n}].rank; ++a) if (!inputs[{n}].shape[a]) return 0;"
        given = f"!!*(const char*)inputs[{n}].data" if axis is None else f"inputs[{n}].shape[{axis}]"
        yield f"if ({given} != {int(value)}) return 0;"
    yield "return 1; }"


def _first_shapes(state: Sequence[Kept]) -> Iterator[str]:
    yield "static void first_shapes(const apollo_tensor* inputs, int64_t capacity, int64_t* lengths) {"
    for each in state:
        given = {axis: f"inputs[{n}].shape[{other}]" for axis, n, other in each.follows} | {
            each.axis: "capacity"
        }
        yield from (f"*lengths++ = {given.get(axis, length or 0)};" for axis, length in enumerate(each.shape))
    yield "}"


def _variant(number: int, placed: Placed) -> list[Any]:
    program = placed.program
    features = "".join(f"{each} " for each in program.machine.features)
    weights = (
        [at, *_type(str(w.dtype), w.shape)] for at, w in zip(placed.weights, program.weights, strict=False)
    )
    names = map(_text, (program.machine.cpu, placed.library, features))
    tests = f"fits{number}" if program.when else 0, f"check{number}"
    sizes = placed.bytecode, len(program.bytecode), len(program.weights)
    return [*names, *sizes, c_table("Weight", weights), *tests]


def _type(dtype: str, shape: Sequence[int | str | None]) -> list[Any]:
    return [_text(dtype), len(shape), c_table("int64_t", ([n if isinstance(n, int) else -1] for n in shape))]


def c_table(element: str, rows: Iterable[Sequence[Any]]) -> str:
    listed = "".join(f"{{{', '.join(map(str, row))}}},\n" for row in rows)
    return f"(const {element}[]){{{listed}{{0}}}}"


def _text(text: str) -> str:
    return f'"{_escaped(text)}"'


def _escaped(text: str) -> str:
    """The first few control characters would end a text, or stand for numbers in it."""
    return "".join(f"\\{byte:03o}" for byte in re.sub("[\0-\3]", "?", text).encode(errors="replace"))


def _checks(needs: Requirements, names: Sequence[str]) -> Iterator[str]:
    """The statements that return a message for the first length or condition that does not hold."""
    sizes = given_sizes(needs)
    listed = c_table("Length", ([_text(needs.sizes[n]), at] for n, at in sizes.items()))
    yield f"const Length* sizes = {listed};"
    yield from size_variables(needs)

    for number, shape in enumerate(needs.input_shapes):
        for axis, extent in (each for each in enumerate(shape) if needs.is_known(each[1], sizes)):
            given, wanted = f"inputs[{number}].shape[{axis}]", c_value(extent)
            text = _escaped(f"input {names[number]!r}: axis {axis} has length ")
            text += f"{_FIRST_NUMBER}, but must have {_SECOND_NUMBER}"
            text += f" ({_escaped(needs.spelled(extent))}, where {_ALL_SIZES})" * (
                not needs.is_known(extent, ())
            )
            yield f'if ({given} != {wanted}) return worded("{text}", {given}, {wanted}, sizes);'
    for each in needs.conditions:
        if needs.is_known(each.low, sizes) and needs.is_known(each.high, sizes):
            broken = f"{c_value(each.low)} {'!=' if each.exact else '>'} {c_value(each.high)}"
            text = f"{_escaped(needs.in_words(each))}, but {_ALL_SIZES}"
            yield f'if ({broken}) return worded("{text}", 0, 0, sizes);'


def given_sizes(needs: Requirements) -> dict[int, str]:
    """For each open size that is the length of an input, how C reads that."""
    shapes = enumerate(needs.input_shapes)
    return needs.sizes_in([[f"inputs[{n}].shape[{a}]" for a in range(len(shape))] for n, shape in shapes])


def size_variables(needs: Requirements) -> list[str]:
    return [f"Wide size{n} = {at};" for n, at in given_sizes(needs).items()]


def c_value(formula: Formula) -> str:
    """A formula in C, after `ARITHMETIC` and the `size_variables`."""

    def atom(kind: str, *operands: Any) -> str:
        if kind == "size":
            return f"size{operands[0]}"
        return f"{'least' if kind == 'min' else 'quotient'}({', '.join(map(c_value, operands))})"

    terms = (" * ".join([_wide(factor), *(atom(*each) for each in atoms)]) for factor, *atoms in formula)
    return f"({' + '.join(terms) or 0})"


def _wide(number: int) -> str:
    """C has no literal of 128 bits."""
    return (
        f"(Wide){number}"
        if abs(number) < 1 << 62
        else f"({_wide(number >> 60)} * (1ll << 60) + {number % (1 << 60)})"
    )
