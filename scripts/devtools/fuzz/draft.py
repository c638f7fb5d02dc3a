"""A random graph while it grows. Each node is evaluated as it is added, so that later ones can fit it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from devtools.fuzz.bounded import Bounded, is_float
from devtools.fuzz.graphs import Dim, Feed, dims_of
from devtools.fuzz.reference import evaluate_node

T = TypeVar("T")


class Unfit(Exception):
    """The operator that was drawn does not suit its operand."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


def elements(shape: Sequence[Dim]) -> int:
    return math.prod(dim if isinstance(dim, int) else max(dim) for dim in shape)


@dataclass(frozen=True)
class Value:
    name: str
    runs: tuple[Bounded, ...]

    @property
    def shape(self) -> list[Dim]:
        return dims_of([run.value.shape for run in self.runs])

    @property
    def rank(self) -> int:
        return self.runs[0].value.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.runs[0].dtype

    def length(self, axis: int) -> int:
        """Of an axis that must be fixed."""
        dim = self.shape[axis]
        if not isinstance(dim, int):
            raise Unfit
        return dim


class Draft:
    def __init__(self, random: np.random.Generator, wide: bool, largest: int, runs: int = 1) -> None:
        self.random, self.wide, self.largest = random, wide, largest
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.feeds: list[Feed] = [{} for _ in range(runs)]
        self.values: list[Value] = []
        self.open_dims: list[Dim] = []
        self.non_finite = False

    def pick(self, options: Sequence[T]) -> T:
        require(len(options))
        return options[int(self.random.integers(len(options)))]

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def apply(self, op: str, *operands: Value | list[int], **attributes: Any) -> Value:
        return self.apply_many(op, 1, *operands, **attributes)[0]

    def apply_many(self, op: str, count: int, *operands: Value | list[int], **attributes: Any) -> list[Value]:
        values = [x if isinstance(x, Value) else self.constant(np.array(x, np.int64)) for x in operands]
        names = [f"{op.lower()}{len(self.nodes)}" + f"_{n}" * (count > 1) for n in range(count)]
        node = helper.make_node(op, [x.name for x in values], names, **attributes)
        try:
            runs = [evaluate_node(node, run) for run in zip(*(x.runs for x in values), strict=True)]
        except (ValueError, IndexError) as error:
            raise Unfit from error
        require(all(each.value.size <= self.largest for run in runs for each in run))
        self.nodes.append(node)
        return [Value(name, each) for name, each in zip(names, zip(*runs, strict=True), strict=True)]

    def constant(self, array: np.ndarray) -> Value:
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return Value(self.weights[-1].name, (Bounded.exact(array),) * len(self.feeds))

    def leaf(self, arrays: Sequence[np.ndarray], constant: bool | None = None) -> Value:
        """An input with one array for each run; or, if its shape is fixed, perhaps a constant."""
        if len({array.shape for array in arrays}) == 1 and (
            self.chance(0.5) if constant is None else constant
        ):
            return self.constant(arrays[0])
        name = f"x{len(self.feeds[0])}"
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        return Value(name, tuple(map(Bounded.exact, arrays)))

    def shapes(self, shape: Sequence[Dim]) -> list[list[int]]:
        """For a new input. A length that an operator derived has no name that it could declare."""
        require(elements(shape) <= self.largest)
        require(all(isinstance(dim, int) or dim in self.open_dims for dim in shape))
        return [
            [dim if isinstance(dim, int) else dim[run] for dim in shape] for run in range(len(self.feeds))
        ]

    def fresh(
        self, shape: Sequence[Dim], dtype: Any, constant: bool | None = None, scale: float = 1
    ) -> Value:
        return self.leaf([self._array(each, np.dtype(dtype), scale) for each in self.shapes(shape)], constant)

    def indices(self, shape: Sequence[Dim], lengths: Sequence[Dim]) -> Value:
        """The last axis of `shape` runs over `lengths`, if there are several."""
        limits = np.array([np.min(dim) for dim in lengths]).squeeze()
        require(np.all(limits))
        return self.leaf(
            [np.asarray(self.random.integers(-limits, limits, each)) for each in self.shapes(shape)]
        )

    def _array(self, shape: list[int], dtype: np.dtype, scale: float) -> np.ndarray:
        if not is_float(dtype):
            low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[dtype.kind]
            return np.asarray(self.random.integers(low, high, shape)).astype(dtype)
        array = np.asarray(self.random.normal(0, scale, shape))
        if self.wide and self.chance(0.15):  # ties and zeros
            array = np.asarray(np.rint(array * 2 / scale) * scale / 2)
        if self.non_finite and array.size > 8 and self.chance(0.5):
            for _ in range(self.pick([1, 1, 3])):
                array.flat[self.pick([0, -1, self.pick(range(array.size))])] = self.pick(
                    [np.nan, np.inf, -np.inf]
                )
        return array.astype(dtype)
