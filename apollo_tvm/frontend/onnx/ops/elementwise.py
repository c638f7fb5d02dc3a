"""Operators that compute each element by itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, first_of, named_type, widened
from relay_passes import compounds
from relay_passes.bindings import is_constant
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import bytes_of, is_float, value_type


def _chain(operator: Callable[[Expr, Expr], Expr]) -> Converter:
    """TVM would stack the operands and reduce over the stack."""
    return lambda node: functools.reduce(operator, node.inputs) if node.shapes_known else None


def _mean(node: Node) -> Expr:
    return R.divide(
        functools.reduce(R.add, node.inputs), relax.const(len(node.inputs), dtype_of(node.inputs[0]))
    )


def _pow(node: Node) -> Expr | None:
    """The exponent may have another type than the base."""
    if not node.shapes_known:
        return None
    base, exponent = node.inputs
    dtype = dtype_of(base)
    if is_float(dtype):
        return R.power(base, R.astype(exponent, dtype))
    if is_constant(exponent) and exponent.ty.ndim == 0 and exponent.value.numpy() in (2, 3):
        return functools.reduce(R.multiply, [base] * int(exponent.value.numpy()))
    return R.astype(R.power(R.astype(base, "float64"), R.astype(exponent, "float64")), dtype)


def _division(node: Node) -> None:
    """TVM's converter would fold an integer over a constant 0 into a number."""
    divisor = node.inputs[1]
    if is_constant(divisor) and not is_float(dtype_of(divisor)) and not divisor.value.numpy().all():
        node.inputs[:] = map(node.builder.emit, node.inputs)


def _mod(node: Node) -> Expr | None:
    if node.attrs.get("fmod") or not node.shapes_known or not is_float(dtype_of(node.inputs[0])):
        return None
    return compounds.floored_remainder(node.inputs[0], node.inputs[1], node.number, node.builder.normalize)


def _rounding(node: Node) -> Expr | None:
    """TVM cannot build it for integers."""
    return None if is_float(dtype_of(node.inputs[0])) else node.inputs[0]


def _sign(node: Node) -> Expr | None:
    x = node.inputs[0]
    return R.where(R.isnan(x), x, R.sign(x)) if is_float(dtype_of(x)) else None


def _is_inf(node: Node) -> Expr:
    signs = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    wanted = (node.number(value if node.attrs.get(name, 1) else math.nan) for name, value in signs)
    return R.logical_or(*(R.equal(node.inputs[0], value) for value in wanted))


def _clip(node: Node) -> Expr | None:
    """Before opset 11 the bounds are attributes."""
    if node.opset >= 11:
        return None
    low, high = (
        node.number(node.attrs.get(name, sign * math.inf)) for name, sign in (("min", -1), ("max", 1))
    )
    return R.minimum(R.maximum(node.inputs[0], low), high)


def _cast(node: Node) -> Expr | None:
    """TVM would widen a narrow weight now."""
    x, dtype = node.inputs[0], named_type(node.attrs["to"])
    return (
        R.astype(x, dtype) if is_constant(x) and x.ty.ndim > 1 and dtype in ("float32", "float64") else None
    )


def _bit_cast(node: Node) -> Expr:
    x, dtype = node.inputs[0], named_type(node.attrs["to"])
    if "bool" in (dtype, dtype_of(x)) or "bfloat16" in (dtype, dtype_of(x)):
        raise NotImplementedError("bool and bfloat16 are not supported")
    if bytes_of(dtype) != bytes_of(dtype_of(x)):
        raise ValueError(f"{dtype_of(x)} and {dtype} differ in width")

    def bit_cast(data: te.Tensor) -> te.Tensor:
        return te.compute(data.shape, lambda *i: tirx.reinterpret(dtype, data(*i)), "bit_cast")

    return node.builder.call_te(bit_cast, x)


def _prelu(node: Node) -> Expr:
    x, slope = node.inputs
    return R.where(R.less(x, node.number(0)), R.multiply(x, slope), x)


def _shrink(node: Node) -> Expr:
    dtype = dtype_of(node.inputs[0])
    wide = value_type(dtype) if is_float(dtype) else "float64"
    x = node.builder.normalize(R.astype(node.inputs[0], wide))
    edge, bias, zero = (
        relax.const(n, wide) for n in (node.attrs.get("lambd", 0.5), node.attrs.get("bias", 0), 0)
    )
    below = R.where(R.less(x, R.negative(edge)), R.add(x, bias), zero)
    return R.astype(R.where(R.greater(x, edge), R.subtract(x, bias), below), dtype)


def _thresholded_relu(node: Node) -> Expr:
    x = node.inputs[0]
    return R.where(R.greater(x, node.number(node.attrs.get("alpha", 1))), x, node.number(0))


def _celu(node: Node, x: Expr, number: Callable[[float], Expr]) -> Expr:
    """ONNX's function turns a scalar into a vector."""
    alpha = number(node.attrs.get("alpha", 1))
    below = R.multiply(alpha, compounds.expm1(node.builder.normalize(R.divide(x, alpha)), number))
    return R.add(R.maximum(x, number(0)), R.minimum(below, number(0)))


def _dropout(node: Node) -> Expr:
    training = node.optional(2)
    if training is not None and not (is_constant(training) and not training.value.numpy()):
        raise NotImplementedError("training_mode is not supported")
    x = node.inputs[0]
    return relax.Tuple([x, R.ones_like(x, "bool" if node.opset >= 10 else dtype_of(x))])


ELEMENTWISE: dict[str, Converter] = {
    "Max": _chain(R.maximum),
    "Min": _chain(R.minimum),
    "Sum": _chain(R.add),
    "Mean": _mean,
    "Pow": _pow,
    "Div": _division,
    "Mod": first_of(_division, _mod),
    "Ceil": _rounding,
    "Floor": _rounding,
    "Sign": _sign,
    "IsInf": _is_inf,
    "Clip": _clip,
    "Cast": _cast,
    "BitCast": _bit_cast,
    "Expm1": widened(lambda _, x, number: compounds.expm1(x, number)),
    "Log1p": widened(lambda node, x, number: compounds.log1p(x, number, node.builder.normalize)),
    "PRelu": _prelu,
    "Shrink": _shrink,
    "ThresholdedRelu": _thresholded_relu,
    "Celu": widened(_celu),
    "Dropout": _dropout,
}
