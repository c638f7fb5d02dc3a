"""A transposed convolution, without the products with the zeros that TVM puts between its samples."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from relay_passes.bindings import (
    Editor,
    array_of,
    as_constant,
    is_constant,
    known_shape,
    module_bindings,
    op_name,
    rewrite_bindings,
)
from relay_passes.decoding import ARITHMETIC, Decodings
from relay_passes.expr.parse import dtype_of
from relay_passes.phases import taps_of
from relay_passes.prepare.channels_last import CHANNEL_AXIS

_LAYOUTS = {f"nn.conv{len(s)}d_transpose": (f"NC{s}", f"IO{s}", f"NC{s}") for s in ("W", "HW", "DHW")}


def ConvolvePhases() -> tvm.transform.Pass:
    """Before: `y = conv2d_transpose(x, w, strides=2)`, with a constant filter
    After:  `p = conv2d(x, phases of w); y[k, 2*q + r] = p[(r, k), q]`

    Each remainder `r` by the stride has taps of its own. Those with equally many share a convolution.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if not any(op_name(each.value) in _LAYOUTS for each in module_bindings(module)):
            return module
        return rewrite_bindings(module, partial(_rewrite, Decodings(module)))

    return tvm.transform.module_pass(run, 0, "ConvolvePhases")


@dataclass(frozen=True)
class _Phases:
    """Along one axis, some remainders from `first` on, which have equally many taps."""

    first: int
    taps: tuple[list[int], ...]
    """For each remainder, the tap at each place in its window."""
    stride: int
    cropped: int
    """Results in front of the first that is wanted."""
    padding: tuple[int, int]
    """Of the image, enough for every remainder."""

    @property
    def count(self) -> int:
        return len(self.taps)

    def remainder(self, at: Any) -> Any:
        return (at + self.cropped) % self.stride - self.first

    def position(self, at: Any) -> Any:
        return (at + self.cropped) // self.stride - (len(self.taps[0]) - 1 - self.padding[0])


def _can_lay_out(decodings: Decodings, tensor: relax.Expr) -> bool:
    """Whether it is a constant, or is decoded from some element by element."""
    steps = decodings.steps.get(tensor, {}).values()
    return is_constant(tensor) or (bool(steps) and all(op_name(each) in ARITHMETIC for each in steps))


def _shape(tensor: relax.Expr) -> list[int]:
    return list(map(int, tensor.ty.shape.values))


def _applies(decodings: Decodings, call: relax.Expr) -> bool:
    if (
        op_name(call) not in _LAYOUTS
        or known_shape(call) is None
        or not _can_lay_out(decodings, call.args[1])
    ):
        return False
    attrs = call.attrs
    return (
        (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) == _LAYOUTS[str(op_name(call))]
        and set(map(int, attrs.dilation)) == {1}
        and min(map(int, attrs.padding)) >= 0
        and 0 not in _shape(call.args[1])
        and all(
            isinstance(n, tirx.IntImm) and int(n) > 0 for n in (call.ty.shape[1], call.args[0].ty.shape[1])
        )
    )


def _phases(call: relax.Call, axis: int) -> list[_Phases]:
    attrs, rank = call.attrs, call.ty.ndim - 2
    taps, length = _shape(call.args[1])[2 + axis], call.args[0].ty.shape[2 + axis]
    is_single = isinstance(length, tirx.IntImm) and length.value == 1  # then each tap is a phase of its own
    stride = max(int(attrs.strides[axis]), (taps + int(attrs.output_padding[axis])) * is_single)
    cropped, used = int(attrs.padding[axis]), [taps_of(each, taps, stride) for each in range(stride)]
    before = (taps - 1) // stride - cropped // stride
    after = (taps - int(attrs.padding[rank + axis]) + int(attrs.output_padding[axis]) - 1) // stride
    kinds = (tuple(own) for count, own in itertools.groupby(used, len) if count)
    return [
        _Phases(used.index(own[0]), own, stride, cropped, (max(before, 0), max(after, 0))) for own in kinds
    ]


def _filter(editor: Editor, call: relax.Call, kind: tuple[_Phases, ...], tensor: relax.Expr) -> relax.Expr:
    """That of these phases. Each constant is laid out anew, so a narrow filter stays narrow."""
    step = editor.values.get(tensor, tensor)
    if not is_constant(step):
        operands = [_filter(editor, call, kind, each) for each in step.args]
        return editor.emit(relax.Call(step.op, operands, step.attrs), "filter")
    w, shape = array_of(step), _shape(call.args[1])
    if not w.ndim:
        return step
    own = [1] * (len(shape) - w.ndim) + list(w.shape)
    for axis, (length, wanted) in enumerate(zip(own, shape, strict=True)):
        w = w.reshape(*shape[:axis], *own[axis:])
        w = w.take(np.zeros(wanted, "int64"), axis) if length < wanted else w
    w = w.reshape(int(call.attrs.groups), -1, *shape[1:])
    for axis, phases in enumerate(kind):
        w = w.take(np.array(phases.taps), 3 + 2 * axis)
    w = w.transpose(0, *range(3, w.ndim, 2), 2, 1, *range(4, w.ndim, 2))
    w = w.reshape(-1, *w.shape[-len(kind) - 1 :])
    for axis, length in enumerate([own[0], *own[2:]], 1):  # a scale for each channel remains one
        w = w.take(np.zeros(1, "int64"), axis) if length == 1 < w.shape[axis] else w
    return as_constant(w)


def _rewrite(
    decodings: Decodings, editor: Editor, variable: relax.Var, call: relax.Expr
) -> relax.Expr | None:
    if not _applies(decodings, call):
        return None
    rank, groups, filters = call.ty.ndim - 2, int(call.attrs.groups), _shape(call.args[1])[1]
    kinds = list(itertools.product(*(_phases(call, axis) for axis in range(rank))))
    image, padding = call.args[0], [each.padding[side] for side in (0, 1) for each in kinds[0]]
    if is_constant(call.args[1]):  # otherwise the image may be bytes, which each convolution pads as such
        widths = [0, 0, 0, 0, *(width for each in kinds[0] for width in each.padding)]
        image, padding = editor.emit(relax.op.nn.pad(image, widths), f"{variable.name}/padded"), [0]

    def convolved(kind: tuple[_Phases, ...]) -> relax.Expr:
        convolve, w = getattr(relax.op.nn, f"conv{rank}d"), _filter(editor, call, kind, call.args[1])
        result = convolve(image, w, padding=padding, groups=groups, out_dtype=dtype_of(call))
        return editor.emit(result, f"{variable.name}/phases")

    def interleave(shape: Any, *parts: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            value = tirx.const(0, dtype_of(call))
            for kind, part in zip(kinds, parts, strict=True):
                phase, inside = i[1] // filters if groups > 1 else 0, []
                for each, at in zip(kind, i[2:], strict=True):
                    phase = phase * each.count + (remainder := each.remainder(at))
                    inside += [remainder >= 0] * (each.first > 0)
                    inside += [remainder < each.count] * (each.first + each.count < each.stride)
                channel = phase * filters + (i[1] % filters if groups > 1 else i[1])
                read = part(i[0], channel, *(each.position(at) for each, at in zip(kind, i[2:], strict=True)))
                value = tirx.if_then_else(tirx.all(*inside), read, value) if inside else read
            return value

        return te.compute(shape, element, "interleave")

    attributes = {CHANNEL_AXIS: 1} if groups == 1 else {}
    return editor.builder.call_te(
        interleave, call.ty.shape, *map(convolved, kinds), primfunc_attrs=attributes
    )
