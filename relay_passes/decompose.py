"""Open compound operators into primitives, in their numerically stable forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from relay_passes import compounds
from relay_passes.bindings import Editor, known_shape, op_name, rewrite_bindings
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float, value_type

CONCAT_WIDTH = 32  # each element of a concat tests every operand's range
# TVM does not always count bfloat16 as a float, so these are given float32.
_FLOAT_FUNCTIONS = frozenset(
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor floor_divide floor_mod isfinite isinf "
    "isnan log mod power round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc".split()
)


def Decompose() -> tvm.transform.Pass:
    """Before: `y = log_softmax(x)`
    After:  `d = x - max(x); y = d - log(sum(exp(d)))`

    Half-precision operands are widened to float32 inside each compound operator.
    """
    return tvm.transform.module_pass(lambda module, _: rewrite_bindings(module, _open), 0, "Decompose")


@dataclass(frozen=True)
class _Compound:
    """A call that is being opened."""

    call: relax.Call
    editor: Editor
    name: str

    def emit(self, value: Expr) -> Expr:
        return self.editor.emit(value, f"{self.name}/{op_name(value)}") if op_name(value) else value

    @property
    def attrs(self) -> Any:
        return self.call.attrs

    def operand(self, number: int = 0) -> Expr:
        operand = self.call.args[number]
        wide = value_type(dtype_of(operand))
        return operand if wide == dtype_of(operand) else R.astype(operand, wide)

    def shape(self, number: int = 0) -> list[Any]:
        return known_shape(self.call.args[number]) or []

    def number(self, value: float) -> Expr:
        return relax.const(value, value_type(dtype_of(self.call.args[0])))

    def axes(self, axes: Sequence[Any] | None) -> list[int]:
        rank = len(self.shape())
        return list(range(rank)) if axes is None else [int(axis) % rank for axis in axes]

    def along(self, number: int, axes: Sequence[int]) -> Expr:
        """An operand that lies along `axes` of the first one, made ready to broadcast."""
        operand, rank = self.operand(number), len(self.shape())
        if len(axes) == len(self.shape(number)) > 1:
            operand = R.permute_dims(operand, sorted(range(len(axes)), key=lambda i: axes[i]))
        missing = [axis for axis in range(rank) if axis not in axes]
        return R.expand_dims(operand, missing) if len(axes) == len(self.shape(number)) else operand

    def mean(self, x: Expr, shape: Sequence[Any], axes: Sequence[int], keepdims: bool = True) -> Expr:
        count = math.prod(int(shape[axis]) for axis in axes if isinstance(shape[axis], tirx.IntImm))
        if count and not all(isinstance(shape[axis], tirx.IntImm) for axis in axes):
            return R.mean(x, axes, keepdims)  # Legalize opens it, with the count as a size
        return R.divide(R.sum(x, axes, keepdims), self.number(count))

    def standardized(self, x: Expr, shape: Sequence[Any], axes: Sequence[int]) -> Expr:
        mean = partial(self.mean, shape=shape, axes=axes)
        return compounds.standardized(x, mean, self.number(self.attrs.epsilon))[0]

    def affine(self, x: Expr, axes: Sequence[int]) -> Expr:
        x = R.multiply(x, self.along(1, axes)) if self.attrs.scale else x
        return R.add(x, self.along(2, axes)) if self.attrs.center else x


def _softmax_of(c: _Compound, x: Expr, axis: int) -> Expr:
    weights = R.exp(R.subtract(x, R.max(x, [axis], keepdims=True)))
    # The sum is at least 1, so its reciprocal can neither overflow nor lose digits.
    return R.multiply(weights, R.divide(c.number(1), R.sum(weights, [axis], keepdims=True)))


def _softmax(c: _Compound) -> Expr:
    return _softmax_of(c, c.operand(), c.attrs.axis)


def _log_softmax(c: _Compound) -> Expr:
    x = c.operand()
    shifted = R.subtract(x, R.max(x, [c.attrs.axis], keepdims=True))
    return R.subtract(shifted, R.log(R.sum(R.exp(shifted), [c.attrs.axis], keepdims=True)))


def _mean(c: _Compound) -> Expr:
    return c.mean(c.operand(), c.shape(), c.axes(c.attrs.axis), c.attrs.keepdims)


def _variance(c: _Compound) -> Expr:
    x, axes = c.operand(), c.axes(c.attrs.axis)
    centred = R.subtract(x, c.mean(x, c.shape(), axes))
    return c.mean(R.multiply(centred, centred), c.shape(), axes, c.attrs.keepdims)


def _layer_norm(c: _Compound) -> Expr:
    axes = c.axes(c.attrs.axes)
    return c.affine(c.standardized(c.operand(), c.shape(), axes), axes)


def _rms_norm(c: _Compound) -> Expr:
    x, axes = c.operand(), c.axes(c.attrs.axes)
    inverse = compounds.inverse_rms(x, partial(c.mean, shape=c.shape(), axes=axes), c.number(c.attrs.epsilon))
    return R.multiply(R.multiply(x, inverse), c.along(1, axes))


def _instance_norm(c: _Compound) -> Expr:
    normal = c.standardized(c.operand(), c.shape(), c.axes(c.attrs.axes))
    return c.affine(normal, c.axes([c.attrs.channel_axis]))


def _group_norm(c: _Compound) -> Expr:
    shape, (channel,), groups = c.shape(), c.axes([c.attrs.channel_axis]), c.attrs.num_groups
    grouped = [*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :]]
    axes = sorted([channel + 1, *(axis + (axis > channel) for axis in c.axes(c.attrs.axes))])
    normal = c.standardized(R.reshape(c.operand(), grouped), grouped, axes)
    return c.affine(R.reshape(normal, shape), [channel])


def _batch_norm(c: _Compound) -> Expr:
    x, shape, channel = c.operand(), c.shape(), c.axes([c.attrs.axis])
    others = [axis for axis in range(len(shape)) if axis not in channel]
    running = [c.operand(3), c.operand(4)]
    mean, variance = running
    if c.attrs.training:
        mean = c.mean(x, shape, others, keepdims=False)
    centred = R.subtract(x, R.expand_dims(mean, others))
    if c.attrs.training:
        variance = c.mean(R.multiply(centred, centred), shape, others, keepdims=False)
        new, old = c.number(c.attrs.momentum), c.number(1 - c.attrs.momentum)
        pairs = zip(running, (mean, variance), strict=True)
        running = [R.add(R.multiply(old, was), R.multiply(new, now)) for was, now in pairs]
    scale = R.rsqrt(R.add(variance, c.number(c.attrs.epsilon)))
    scale = R.multiply(scale, c.operand(1)) if c.attrs.scale else scale
    result = R.multiply(centred, R.expand_dims(scale, others))
    return relax.Tuple([R.add(result, c.along(2, channel)) if c.attrs.center else result, *running])


def _gelu(c: _Compound) -> Expr:
    x = c.operand()
    gate = R.add(R.erf(R.multiply(x, c.number(math.sqrt(0.5)))), c.number(1))
    return R.multiply(R.multiply(x, c.number(0.5)), gate)


def _gelu_tanh(c: _Compound) -> Expr:
    """`(1 + tanh(u)) / 2` is `sigmoid(2u)`, which does not cancel for negative `u`."""
    x, scale = c.operand(), 2 * math.sqrt(2 / math.pi)
    slope = R.add(R.multiply(R.multiply(x, x), c.number(0.044715 * scale)), c.number(scale))
    return R.multiply(x, R.sigmoid(R.multiply(x, slope)))


def _silu(c: _Compound) -> Expr:
    x = c.operand()
    return R.multiply(x, R.sigmoid(x))


def _attention(c: _Compound) -> Expr | None:
    """Operands are laid out as (batch, position, head, feature)."""
    (_, queries, heads, depth), (_, keys, shared_heads, _) = c.shape(0), c.shape(1)
    static = all(isinstance(extent, tirx.IntImm) for extent in (heads, shared_heads, depth))
    if c.attrs.window_size is not None or not static:
        return None
    q, k, v = (R.permute_dims(c.operand(number), [0, 2, 1, 3]) for number in range(3))
    if int(heads) != int(shared_heads):
        k, v = (R.repeat(x, int(heads) // int(shared_heads), axis=1) for x in (k, v))
    scale = int(depth) ** -0.5 if c.attrs.scale is None else c.attrs.scale.value
    visible = None
    if c.attrs.causal_mask is not None:
        lead = 0 if c.attrs.causal_mask == "TopLeft" else tirx.abs(keys - queries)
        latest = R.expand_dims(R.arange(lead, queries + lead, dtype="int64"), 1)
        visible = R.less_equal(R.arange(0, keys, dtype="int64"), latest)
    weights = compounds.attention_weights(
        R.matmul(q, R.permute_dims(k, [0, 1, 3, 2])),
        c.number(scale),
        c.number,
        biases=[c.operand(3)] if len(c.call.args) > 3 else [],
        visible=visible,
        softmax=lambda scores: _softmax_of(c, scores, -1),
    )
    return R.permute_dims(R.matmul(weights, v), [0, 2, 1, 3])


def _position_of(extreme: Callable[..., Expr]) -> Callable[[_Compound], Expr]:
    """argmax is the least position that holds the maximum or, as in NumPy, a NaN."""

    def open_call(c: _Compound) -> Expr:
        x = c.call.args[0]  # not widened, so that both sides are rounded
        x, axes = (
            R.astype(x, "uint8") if dtype_of(x) == "bool" else x,
            c.axes(None if c.attrs.axis is None else [c.attrs.axis]),
        )
        found = R.equal(x, extreme(x, axes, keepdims=True))
        if is_float(dtype_of(c.call.args[0])):
            found = R.logical_or(found, R.isnan(c.operand()))
        shape = [length if axis in axes else 1 for axis, length in enumerate(c.shape())]
        positions = R.reshape(R.arange(0, math.prod(shape), dtype="int64"), shape)
        return R.min(R.where(found, positions, relax.const(2**63 - 1, "int64")), axes, c.attrs.keepdims)

    return open_call


def _adaptive_average(c: _Compound) -> Expr | None:
    layout = str(c.attrs.layout)
    if layout != str(c.attrs.out_layout) or not layout.isupper() or c.attrs.output_size is None:
        return None
    axes = [layout.index(letter) for letter in "DHW" if letter in layout]
    counts = dict(zip(axes, map(int, c.attrs.output_size), strict=True))
    return compounds.adaptive_average(c.editor.builder, c.emit(c.operand()), counts, c.emit)


_COMPOUNDS: dict[str | None, Callable[[_Compound], Expr | None]] = {
    "nn.softmax": _softmax,
    "nn.log_softmax": _log_softmax,
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _rms_norm,
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _instance_norm,
    "nn.batch_norm": _batch_norm,
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.silu": _silu,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    **{f"nn.adaptive_avg_pool{rank}d": _adaptive_average for rank in (1, 2, 3)},
    "mean": _mean,
    "variance": _variance,
    "std": lambda c: R.sqrt(_variance(c)),
    "argmax": _position_of(R.max),
    "argmin": _position_of(R.min),
}


def _open(editor: Editor, variable: relax.Var, value: Expr) -> Expr | None:
    name = op_name(value)
    if name == "concat":
        return _narrow_concat(editor.resolve(value.args[0]), value.attrs.axis)
    if name == "grad.take_backward" and all(known_shape(operand) is not None for operand in value.args):
        return _take_backward(editor, value)
    if name == "scatter_elements" and value.attrs.reduction != "mean" and all(map(known_shape, value.args)):
        x, indices, updates = value.args
        places = compounds.scattered_places(
            editor.builder,
            x,
            indices,
            int(value.attrs.axis) % x.ty.ndim,
            wraps=value.attrs.reduction != "add",
        )
        return R.scatter_nd(x, editor.emit(places, f"{variable.name}/places"), updates, value.attrs.reduction)
    if name in ("max", "min") and dtype_of(variable) == "bool":  # TVM knows no lowest bool
        return R.astype(relax.Call(value.op, [R.astype(value.args[0], "uint8")], value.attrs), "bool")
    if name in ("negative", "sign") and _element_type(value.args[0]).startswith("u"):  # TVM would write a -1
        x, zero, one = value.args[0], *(relax.const(n, dtype_of(variable)) for n in (0, 1))
        return R.subtract(zero, x) if name == "negative" else R.minimum(x, one)
    if name in _FLOAT_FUNCTIONS and _element_type(value.args[0]) == "bfloat16":
        wide = relax.Call(value.op, [R.astype(operand, "float32") for operand in value.args], value.attrs)
        return _narrowed(wide, dtype_of(variable))
    if name not in _COMPOUNDS or any(known_shape(operand) is None for operand in value.args):
        return None
    opened = _COMPOUNDS[name](_Compound(value, editor, variable.name))
    if opened is None:
        return None
    if isinstance(opened, relax.Tuple):
        pairs = zip(opened.fields, variable.ty.fields, strict=True)
        return relax.Tuple([_narrowed(field, str(ty.dtype.dtype)) for field, ty in pairs])
    return _narrowed(opened, dtype_of(variable))


def _take_backward(editor: Editor, call: relax.Call) -> Expr:
    """A scatter-add into zeros, with the indexed axis in front."""
    gradient, x, indices = call.args
    shape, positions = known_shape(x) or [], known_shape(indices) or []
    axis = int(call.attrs.axis or 0) % len(shape)
    before, after = list(range(axis)), list(range(axis + len(positions), gradient.ty.ndim))
    updates = R.permute_dims(gradient, [*range(axis, axis + len(positions)), *before, *after])
    zeros = R.zeros([shape[axis], *shape[:axis], *shape[axis + 1 :]], dtype_of(x))
    rows = R.expand_dims(_taken_rows(editor, x, indices, shape[axis]), -1)
    table = R.scatter_nd(zeros, rows, updates, reduction="add")
    return R.permute_dims(table, [*range(1, axis + 1), 0, *range(axis + 1, len(shape))])


def _taken_rows(editor: Editor, x: Expr, indices: Expr, length: Any) -> Expr:
    """The backward operator has no mode of its own, so that of the forward one is looked up."""
    takes = [value for value in editor.values.values() if op_name(value) == "take"]
    same = [take for take in takes if take.args[0].same_as(x) and take.args[1].same_as(indices)]
    # After a checkpoint, the operands are recomputed copies.
    alike = same or [take for take in takes if take.args[0].ty == x.ty and take.args[1].ty == indices.ty]
    modes = {str(take.attrs.mode) for take in alike}
    if modes <= {"fast", "nan"}:
        return indices
    if len(modes) > 1:
        raise ValueError(f"take_backward could belong to a take in any of the modes {sorted(modes)}")
    rows = R.astype(indices, "int64")
    if modes == {"clip"}:
        return R.clip(rows, 0, length - 1)
    return R.floor_mod(rows, R.reshape(R.arange(length, length + 1, dtype="int64"), []))


def _element_type(operand: Expr) -> str:
    typed = isinstance(operand.ty, relax.TensorType) and operand.ty.dtype is not None
    return dtype_of(operand) if typed else ""


def _narrowed(wide: Expr, dtype: str) -> Expr:
    return wide if value_type(dtype) == dtype else R.astype(wide, dtype)


def _narrow_concat(operands: Expr, axis: int) -> Expr | None:
    if not isinstance(operands, relax.Tuple) or len(operands.fields) <= CONCAT_WIDTH:
        return None
    parts = list(operands.fields)
    while len(parts) > 1:
        parts = [R.concat(parts[at : at + CONCAT_WIDTH], axis) for at in range(0, len(parts), CONCAT_WIDTH)]
    return parts[0]
