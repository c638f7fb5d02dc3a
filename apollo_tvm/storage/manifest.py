"""The description of a saved model, as JSON data."""

from __future__ import annotations

from typing import Any

from tvm import tirx

from apollo_tvm.runtime.indices import IndexRange
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.runtime.requirements import Requirement, Requirements
from apollo_tvm.runtime.signature import Input, Signature
from relay_passes.expr.index import Atom, Index, Least, Quotient, Size, least, product, total

Data = dict[str, Any]


def read_machine(data: Data) -> Machine:
    return Machine(data["system"], data["cpu"], tuple(data["features"]), data["gpu"])


def read_signature(data: Data) -> Signature:
    inputs = (Input(each["name"], each["dtype"], tuple(each["shape"])) for each in data["inputs"])
    return Signature(tuple(inputs), tuple(data["outputs"]))


def requirements_data(requirements: Requirements) -> Data:
    """An index is a list of terms, each `[coefficient, *atoms]`. Sizes are numbered, as names may repeat."""
    sizes: dict[Size, int] = {}

    def index(value: Index) -> list[Any]:
        return [[coefficient, *map(atom, atoms)] for atoms, coefficient in value.terms]

    def atom(value: Atom) -> list[Any]:
        if isinstance(value, Size):
            return ["size", sizes.setdefault(value, len(sizes))]
        return [{Quotient: "//", Least: "min"}[type(value)], *map(index, value.children)]  # type: ignore[arg-type]

    return {
        "input_shapes": [list(map(index, shape)) for shape in requirements.input_shapes],
        "conditions": [
            {**vars(each), "low": index(each.low), "high": index(each.high)}
            for each in requirements.conditions
        ],
        "indices": [
            [each.number, index(each.low), index(each.high), index(each.gathered)]
            for each in requirements.indices
        ],
        "sizes": list(map(str, sizes)),
    }


def read_requirements(data: Data) -> Requirements:
    sizes = [Size(tirx.Var(name, "int64")).index for name in data["sizes"]]

    def index(terms: list[Any]) -> Index:
        return total(product(atom(*each) for each in atoms) * coefficient for coefficient, *atoms in terms)

    def atom(kind: str, *operands: Any) -> Index:
        if kind == "size":
            return sizes[operands[0]]
        first, second = map(index, operands)
        return first // second if kind == "//" else least(first, second)

    return Requirements(
        [tuple(map(index, shape)) for shape in data["input_shapes"]],
        [
            Requirement(index(c["low"]), index(c["high"]), c["exact"], c["why"], c.get("words", ""))
            for c in data["conditions"]
        ],
        [IndexRange(number, *map(index, rest)) for number, *rest in data.get("indices", ())],
    )
