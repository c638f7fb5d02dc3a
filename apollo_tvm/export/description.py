"""A model's inputs, conditions and weights as C tables. Users' names reach C only as escaped bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.runtime.machine import cpuinfo_name
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.requirements import Formula, Requirements
from apollo_tvm.runtime.signature import Kept

_SOURCE = """
#include "description.h"
typedef __int128 Length;
static Length quotient(Length a, Length b) {{ return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }}
static Length least(Length a, Length b) {{ return a < b ? a : b; }}
{functions}
const Description apollo_description = {{
  APOLLO_EXPORT_VERSION, {counts}, {size}, {inputs}, {outputs}, {variants}, {kept}, first_shapes
}};
"""


@dataclass(frozen=True)
class Placed:
    """A program, and where its parts are."""

    program: Program
    library: str
    bytecode: int
    weights: Sequence[int]


def describe(variants: Sequence[Placed], size: int) -> str:
    program = next(each.program for each in variants if not each.program.when)
    inputs, outputs, state = program.signature.inputs, program.signature.outputs, program.signature.state
    kept = ([_text(k.dtype), len(k.shape), -1 if k.counter is None else k.counter] for k in state)
    functions = [line for n, each in enumerate(variants) for line in _tests(n, each.program)]
    return _SOURCE.format(
        functions="\n".join([*functions, *_first_shapes(state)]),
        counts=f"{len(inputs)}, {len(outputs)}, {len(variants)}, {len(state)}",
        kept=_table("Kept", kept),
        size=size,
        inputs=_table(
            "apollo_port", ([_text(each.name), *_type(each.dtype, each.shape or ())] for each in inputs)
        ),
        outputs=_table("apollo_port", ([_text(name)] for name in outputs)),
        variants=_table("Variant", (_variant(*each) for each in enumerate(variants))),
    )


def _tests(number: int, program: Program) -> Iterator[str]:
    names = [each.name for each in (*program.signature.inputs, *program.signature.state)]  # type: ignore[attr-defined]
    yield f"static const char* check{number}(const apollo_tensor* inputs) {{"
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
    features = "".join(f"{cpuinfo_name(each)} " for each in program.machine.features)
    weights = (
        [at, *_type(str(w.dtype), w.shape)] for at, w in zip(placed.weights, program.weights, strict=True)
    )
    names = map(_text, (program.machine.cpu, placed.library, features))
    tests = f"fits{number}" if program.when else 0, f"check{number}"
    sizes = placed.bytecode, len(program.bytecode), len(program.weights)
    return [*names, *sizes, _table("Weight", weights), *tests]


def _type(dtype: str, shape: Sequence[int | str]) -> list[Any]:
    return [_text(dtype), len(shape), _table("int64_t", ([-1 if isinstance(n, str) else n] for n in shape))]


def _table(element: str, rows: Iterable[Sequence[Any]]) -> str:
    listed = "".join(f"{{{', '.join(map(str, row))}}},\n" for row in rows)
    return f"(const {element}[]){{{listed}{{0}}}}"


def _text(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace")) + '"'


def _checks(needs: Requirements, names: Sequence[str]) -> Iterator[str]:
    """Those of `Requirements.check`."""
    sizes: dict[int, str] = {}
    lengths = [
        (n, axis, extent) for n, shape in enumerate(needs.input_shapes) for axis, extent in enumerate(shape)
    ]
    for number, axis, extent in lengths:
        match extent:
            case [[1, ["size", size]]]:
                sizes.setdefault(size, f"inputs[{number}].shape[{axis}]")

    def value(formula: Formula) -> str:
        terms = (
            " * ".join([f"(Length){factor}", *(atom(*each) for each in atoms)]) for factor, *atoms in formula
        )
        return f"({' + '.join(terms) or 0})"

    def atom(kind: str, *operands: Any) -> str:
        if kind == "size":
            return sizes[operands[0]]
        return f"{'least' if kind == 'min' else 'quotient'}({', '.join(map(value, operands))})"

    for number, axis, extent in lengths:
        if needs.is_known(extent, sizes):
            message = f"input {names[number]!r}: axis {axis} must have length {needs.spelled(extent)}"
            yield f"if (inputs[{number}].shape[{axis}] != {value(extent)}) return {_text(message)};"
    for each in needs.conditions:
        if needs.is_known(each.low, sizes) and needs.is_known(each.high, sizes):
            broken = f"{value(each.low)} {'!=' if each.exact else '>'} {value(each.high)}"
            yield f"if ({broken}) return {_text(needs.in_words(each))};"
