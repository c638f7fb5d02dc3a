"""Recognise a product that is written in TE by its expression, and hand it to the rewrites as an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from relay_passes.bindings import Editor, module_bindings, rewrite_bindings
from relay_passes.effects import exposed_variables
from relay_passes.expr.axes import digits
from relay_passes.expr.index import ONE, ZERO, Axis, Index, flatten, unflatten
from relay_passes.expr.parse import Unreadable
from relay_passes.expr.scalar import (
    HALF_TYPES,
    TRUE,
    Apply,
    Buffer,
    Constant,
    Fold,
    Load,
    Scalar,
    Weight,
    constant,
    load,
    not_negative,
)
from relay_passes.expr.term import find, substitute, walk
from relay_passes.graph import Graph
from relay_passes.legalize import open_stages
from relay_passes.operations import Operation
from relay_passes.simplify import Simplify

_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": R.add, "sub": R.subtract, "mul": R.multiply, "div": R.divide, "sqrt": R.sqrt,
}  # fmt: skip
_MOST_TERMS = 200  # in one stage; a longer formula is no scale


def RaiseProducts() -> tvm.transform.Pass:
    """Before: `y = call_tir(sum of x[i, k] * w[j, k]); z = call_tir(y[i, j] * s[j])`, with a constant `w`
    After:  `y = matmul(x, transposed w); z = multiply(y, s)`

    Convolutions are raised too, and so are the stages that dequantize a product's operands or scale its
    result. They then get all that an operator gets: integer arithmetic, folded scales and Winograd.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if not any(map(_reduces, module.functions.values())) or exposed_variables(module):
            return module
        raiser = _Raiser(Graph(rewrite_bindings(module, open_stages)))
        return Simplify()(rewrite_bindings(raiser.graph.module, raiser.rewrite)) if raiser.raised else module

    return tvm.transform.module_pass(run, 0, "RaiseProducts")


def _reduces(function: Any) -> bool:
    starts: list[Any] = []
    if isinstance(function, tirx.PrimFunc):
        tvm_ffi.structural_walk(function.body, (s_tir.SBlock, lambda block: starts.append(block.init)))
    return any(each is not None for each in starts)


class _Raiser:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._tensors = graph, graph.tensors
        self.raised: dict[relax.Var, Expr] = {}
        self._fixed: set[relax.Var] = set()
        self._makers: dict[Buffer, Operation] = {}
        self._lengths: dict[Index, Any] = {}
        for binding in module_bindings(graph.module):
            if self._fixed.issuperset(graph.sources(binding)):
                self._fixed.add(binding.var)
            if isinstance(operation := graph.operation(binding), Operation):
                self._makers[operation.result] = operation
        scaled: set[Buffer] = set()
        for each in self._makers.values():
            if (each.primitive.folds or not scaled.isdisjoint(each.inputs)) and self._raise(each):
                scaled.add(each.result)
        operands = {b for each in scaled if self._makers[each].primitive.folds for b in self._sources(each)}
        for each in reversed(self._makers.values()):
            if each.result in operands and not each.primitive.folds and self._raise(each):
                operands.update(each.inputs)

    def rewrite(self, editor: Editor, variable: relax.Var, _: Expr) -> Expr | None:
        if variable not in self.raised:
            return None
        value = editor.flatten(self.raised[variable], variable.name)
        return value if value.ty == variable.ty else None  # the stage may broadcast or crop as well

    def _sources(self, product: Buffer) -> list[Buffer]:
        """The operands of a product, and what an image among them is before its padding."""
        inputs = self._makers[product].inputs
        return [*inputs, *(self._unpadded(each)[0] for each in inputs)]

    def _raise(self, operation: Operation) -> bool:
        axes, value = self._over_axes(operation)
        types = {buffer.dtype for buffer in (*operation.inputs, operation.result)}
        repeats = any(a.extent is not ONE and a not in value.varies_with for a in operation.primitive.reduced)
        if len(walk([value])) <= _MOST_TERMS and types.isdisjoint([*HALF_TYPES, "bool"]) and not repeats:
            with suppress(Unreadable):
                self.raised[operation.binding.var] = self._tensor(value, axes)
        return operation.binding.var in self.raised

    def _axes_of(self, buffer: Buffer, name: str) -> tuple[list[Axis], list[Index]]:
        """An axis for each dimension of a tensor, and its coordinate, which is 0 for a length of 1."""
        shape = self._tensors.shape(tensor := self._tensors.tensor(buffer))
        self._lengths |= zip(shape, tensor.ty.shape.values, strict=True)
        axes = [Axis(f"{name}{n}", extent) for n, extent in enumerate(shape)]
        return axes, [ZERO if axis.extent is ONE else axis.index for axis in axes]

    def _over_axes(self, operation: Operation) -> tuple[list[Axis], Scalar]:
        axes, point = self._axes_of(operation.result, "i")
        value = operation.primitive.at(flatten(point, [axis.extent for axis in axes]))
        return axes, substitute([value], {a: ZERO for a in operation.primitive.reduced if a.extent is ONE})[0]

    def _tensor(self, value: Scalar, axes: Sequence[Axis]) -> Expr:
        """Operators that compute `value` at each point of the axes, or that broadcast to that."""
        match value:
            case Constant() if value.dtype != "bool":
                return relax.const(value.value, value.dtype)
            case Apply(op="cast") if value.dtype != "bool":
                return R.astype(self._tensor(value.operands[0], axes), value.dtype)
            case Apply() if value.op in _ARITHMETIC:
                return _ARITHMETIC[value.op](*(self._tensor(each, axes) for each in value.operands))
            case Fold(op="add"):
                return self._product(value.operand, list(axes))
            case Load() if value.guard is TRUE and (order := digits(value.offset, axes, value.buffer.size)):
                tensor, stored = self._tensors.tensor(value.buffer), order[::-1]
                if (wanted := [axis for axis in axes if axis in stored]) != stored:
                    tensor = R.permute_dims(
                        R.reshape(tensor, self._shape(stored)), list(map(stored.index, wanted))
                    )
                return R.reshape(tensor, self._shape([a if a in stored else Axis("", ONE) for a in axes]))
            case Load() if value.guard is TRUE and value.buffer.size is ONE:
                return R.reshape(self._tensors.tensor(value.buffer), [])
        raise Unreadable("it is more than arithmetic on whole tensors")

    def _shape(self, axes: Sequence[Axis]) -> list[Any]:
        if not all(axis.extent.value or axis.extent in self._lengths for axis in axes):
            raise Unreadable("it sums over an open length")
        return [axis.extent.value or self._lengths[axis.extent] for axis in axes]

    def _is_fixed(self, value: Scalar) -> bool:
        buffers = (read.buffer for read in find([value], Load))
        return all(isinstance(b, Weight) or self._tensors.tensor(b) in self._fixed for b in buffers)

    def _product(self, summand: Scalar, kept: list[Axis]) -> Expr:
        """The weight is the largest fixed factor, times those that vary along no other axis."""
        parts = _factors(summand)
        fixed = [
            {a for a in each.varies_with if isinstance(a, Axis)} if self._is_fixed(each) else None
            for each in parts
        ]
        own = max((each for each in fixed if each), key=len, default=set[Axis]())
        sides = [
            [p for p, f in zip(parts, fixed, strict=True) if bool(f and f <= own) is side]
            for side in (False, True)
        ]
        columns, depth = own.intersection(kept), sorted(own.difference(kept), key=str)
        if not all(sides) or len(columns) != 1 or not depth:
            raise Unreadable("it is no product with a weight")
        (left, right), (column,) = (functools.reduce(Scalar.__mul__, each) for each in sides), columns
        if column in left.varies_with or self._is_fixed(left):
            raise Unreadable("it is no product of activations with a weight")
        with suppress(Unreadable):
            if column is kept[-1] and len(depth) == 1 and depth[0] in left.varies_with:
                return R.matmul(
                    self._tensor(left, [*kept[:-1], *depth]), self._tensor(right, [*depth, column])
                )
        return self._convolution(left, right, kept, kept.index(column))

    def _convolution(self, left: Scalar, right: Scalar, kept: list[Axis], channel_at: int) -> Expr:
        pixel = max(find([left], Load), key=lambda each: len(each.varies_with))
        axes, point = self._axes_of(pixel.buffer, "p")
        shape, rank = [axis.extent for axis in axes], len(axes) - 2
        if (
            len(axes) != len(kept)
            or rank not in (1, 2, 3)
            or channel_at not in (1, rank + 1)
            or pixel.guard is not TRUE
        ):
            raise Unreadable("it is no convolution")
        if not pixel.varies_with.issuperset(
            a for n, a in enumerate(kept) if n != channel_at and a.extent is not ONE
        ):
            raise Unreadable("it repeats its results")
        moves = [_window(*each, kept) for each in zip(unflatten(pixel.offset, shape), kept, strict=True)]
        batch, (_, channel, step) = moves[0], moves[channel_at]
        sides = [n for n in range(1, rank + 2) if n != channel_at]
        strides, taps, dilation = zip(*(moves[n] for n in sides), strict=True)
        summed = [axis for axis in (channel, *taps) if axis.extent is not ONE]
        if (
            (batch[0], batch[1].extent, step) != (1, ONE, 1)
            or channel.extent is not shape[channel_at]
            or len(set(summed)) < len(summed)
        ):
            raise Unreadable("it is no convolution")
        source, before, after = self._unpadded(pixel.buffer)
        if left is pixel and not any(each[n] for each in (before, after) for n in (0, channel_at)):
            image, padding = (
                self._tensors.tensor(source),
                [each[n] for each in (before, after) for n in sides],
            )
        else:
            meanings = {pixel: load(pixel.buffer, flatten(point, shape)), channel: point[channel_at]}
            image, padding = self._tensor(substitute([left], meanings)[0], axes), [0] * 2 * rank
        weight, letters = self._tensor(right, [kept[channel_at], channel, *taps]), "DHW"[-rank:]
        if not right.varies_with.issuperset(summed):
            raise Unreadable("its weight is the same for several taps")
        layout = f"NC{letters}" if channel_at == 1 else f"N{letters}C"
        return getattr(R.nn, f"conv{rank}d")(
            image, weight, strides, padding, dilation, 1, layout, f"OI{letters}"
        )

    def _unpadded(self, image: Buffer) -> tuple[Buffer, list[int], list[int]]:
        """The tensor that an image is, but for zeros around it, and how many lie before and after."""
        (axes, point), maker = self._axes_of(image, "i"), self._makers.get(image)
        plain = image, [0] * len(axes), [0] * len(axes)
        value = self._over_axes(maker)[1] if maker else None
        if (
            not isinstance(value, Apply)
            or value.op != "select"
            or not isinstance(read := value.operands[1], Load)
        ):
            return plain
        shape = self._tensors.shape(self._tensors.tensor(read.buffer))
        if (
            len(shape) != len(axes)
            or read.buffer.dtype != image.dtype
            or value.operands[2] is not constant(0, image.dtype)
        ):
            return plain
        tests = set(_factors(value.operands[0], "and"))
        starts = (
            [(at - getattr(test, "index", ZERO)).value for test in tests] if at is not ZERO else []
            for at in point
        )
        before = [max((n for n in each if n), default=0) for each in starts]
        inner = [at - n for at, n in zip(point, before, strict=True)]
        after = [
            (axis.extent - length - n).value for axis, length, n in zip(axes, shape, before, strict=True)
        ]
        inside = {
            not_negative(each)
            for at, length in zip(inner, shape, strict=True)
            for each in (at, length - 1 - at)
        }
        widths = [n for n in after if n is not None and n >= 0]
        fits = tests == inside - {TRUE} and read.offset is flatten(inner, shape) and len(widths) == len(axes)
        return (read.buffer, before, widths) if fits and min(before) >= 0 else plain


def _factors(value: Scalar, op: str = "mul") -> list[Scalar]:
    if isinstance(value, Apply) and value.op == op:
        return [part for each in value.operands for part in _factors(each, op)]
    return [value]


def _window(coordinate: Index, result: Axis, kept: Sequence[Axis]) -> tuple[int, Axis, int]:
    """The stride, tap and dilation of `result * stride + tap * dilation`. What is absent counts as 1."""
    stride = coordinate.coefficient(result)
    rest = coordinate - stride * result.index
    tap = next(
        (each for each in rest.children if isinstance(each, Axis) and each not in kept), Axis("tap", ONE)
    )
    dilation = rest.coefficient(tap)
    if rest is not dilation * tap.index or any(
        each.value is None or each.value < 0 for each in (stride, dilation)
    ):
        raise Unreadable("it reads no window")
    return stride.hint or 1, tap, dilation.hint or 1
