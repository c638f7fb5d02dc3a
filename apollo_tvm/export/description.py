"""A model's inputs, conditions and weights as C tables. Users' names reach C only as escaped bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.runtime.machine import cpuinfo_name
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.requirements import Formula, Requirements

_SOURCE = """
#include "description.h"
typedef __int128 Length;
static Length quotient(Length a, Length b) {{ return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }}
static Length least(Length a, Length b) {{ return a < b ? a : b; }}
static const char* check(const apollo_tensor* inputs) {{
  {checks}
  return 0;
}}
const Description apollo_description = {{
  APOLLO_EXPORT_VERSION, {counts}, {size}, {inputs}, {outputs}, {variants}, check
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
    program = variants[0].program
    inputs, outputs = program.signature.inputs, program.signature.outputs
    return _SOURCE.format(
        checks="\n  ".join(_checks(program.requirements, [each.name for each in inputs])),
        counts=f"{len(inputs)}, {len(outputs)}, {len(variants)}",
        size=size,
        inputs=_table(
            "apollo_port", ([_text(each.name), *_type(each.dtype, each.shape or ())] for each in inputs)
        ),
        outputs=_table("apollo_port", ([_text(name)] for name in outputs)),
        variants=_table("Variant", map(_variant, variants)),
    )


def _variant(placed: Placed) -> list[Any]:
    program = placed.program
    features = "".join(f"{cpuinfo_name(each)} " for each in program.machine.features)
    weights = (
        [at, *_type(str(w.dtype), w.shape)] for at, w in zip(placed.weights, program.weights, strict=True)
    )
    names = map(_text, (program.machine.cpu, placed.library, features))
    return [*names, placed.bytecode, len(program.bytecode), len(program.weights), _table("Weight", weights)]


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
