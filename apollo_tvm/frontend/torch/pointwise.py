"""Element-wise operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops.checks import checked
from apollo_tvm.frontend.torch.call import Call, Converter
from relay_passes import compounds
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float


def _plain(operator: Callable[..., Expr], on_bools: Callable[..., Expr] | None = None) -> Converter:
    def convert(c: Call, *operands: Any) -> Expr:
        return (on_bools if on_bools and c.dtype == "bool" else operator)(*map(c.operand, operands))

    return convert


def _by_element(function: Callable[[Any], Any]) -> Converter:
    """For a function that Relax lacks."""

    def compute(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *i: function(x(*i)), function.__name__)

    return lambda c, x: c.builder.call_te(compute, c.operand(x), primfunc_name_hint=function.__name__)


def _rounding(operator: Callable[[Expr], Expr]) -> Converter:
    return lambda c, x: operator(c.operand(x)) if is_float(c.dtype) else x


def _logical(operator: Callable[..., Expr]) -> Converter:
    return lambda c, *operands: operator(*(c.cast(operand, "bool") for operand in operands))


def _comparison(operator: Callable[[Expr, Expr], Expr]) -> Converter:
    def convert(c: Call, a: Any, b: Any) -> Expr:
        common = c.common_dtype()
        ordered = "uint8" if common == "bool" else common
        return operator(*(c.cast(c.cast(operand, common), ordered) for operand in (a, b)))

    return convert


def _scaled(operator: Converter) -> Converter:
    def convert(c: Call, a: Any, b: Any, alpha: Any) -> Expr:
        return operator(c, a, b if alpha == 1 else _multiply(c, b, alpha))

    return convert


_multiply = _plain(R.multiply, R.logical_and)


def _divisor(c: Call, value: Any) -> Expr:
    """On a GPU, PyTorch lets an integer be divided by 0. Our check would end the CUDA context there."""
    value = c.operand(value)
    return (
        value
        if is_float(c.dtype) or c.is_on_cpu
        else R.where(R.equal(value, c.operand(0)), c.operand(1), value)
    )


def _checked(c: Call, x: Expr, holds: Expr, complaint: str) -> Expr:
    return checked(c.builder, c.emit(x), c.fitted(holds), complaint)


def _divide(c: Call, a: Any, b: Any, rounding: str | None = None) -> Expr:
    a, b = c.operand(a), _divisor(c, b)
    if not is_float(c.dtype):
        return R.floor_divide(a, b) if rounding == "floor" else R.divide(a, b)
    quotient = c.emit(R.divide(a, b))
    if rounding != "floor":
        return R.trunc(quotient) if rounding else quotient
    # As in Python, 1 // 0.1 is 9, although 1 / 0.1 rounds to 10.
    rest = c.emit(R.mod(a, b))
    whole = R.subtract(
        R.round(R.divide(R.subtract(a, rest), b)), c.operand(compounds.signs_differ(rest, b, c.operand))
    )
    return R.where(R.equal(b, c.operand(0)), quotient, whole)


def _power(c: Call, base: Any, exponent: Any) -> Expr:
    base = c.operand(base)
    if is_float(c.dtype):
        special = {0.5: R.sqrt, -0.5: R.rsqrt}.get(exponent) if isinstance(exponent, float) else None
        return special(base) if special else R.power(base, c.operand(exponent))
    if not isinstance(exponent, int) or exponent < 0:
        raise NotImplementedError("an integer can be raised only to a fixed natural number")
    result = R.ones_like(base)
    for digit in f"{exponent:b}":
        result = c.emit(R.multiply(result, result))
        result = R.multiply(result, base) if digit == "1" else result
    return result


def _clamp(c: Call, x: Expr, low: Any, high: Any) -> Expr:
    x = c.operand(x) if low is None else R.maximum(c.operand(x), c.operand(low))
    return x if high is None else R.minimum(x, c.operand(high))


def _elu(c: Call, x: Expr, alpha: float, scale: float, input_scale: float) -> Expr:
    x = c.operand(x)
    below = _multiply(c, compounds.expm1(c.emit(_multiply(c, x, input_scale)), c.operand), alpha * scale)
    return R.where(R.greater(x, c.operand(0)), _multiply(c, x, scale), below)


def _leaky_relu(c: Call, x: Expr, slope: float) -> Expr:
    x = c.operand(x)
    return R.where(R.greater(x, c.operand(0)), x, _multiply(c, x, slope))


def _lerp(c: Call, start: Expr, end: Expr, weight: Any) -> Expr:
    """From the nearer end, so that the weights 0 and 1 are exact."""
    start, end = c.operand(start), c.operand(end)
    gap = c.emit(R.subtract(end, start))
    if isinstance(weight, int | float):
        base, weight = (start, weight) if abs(weight) < 0.5 else (end, weight - 1)
    else:
        weight = c.operand(weight)
        near = c.emit(R.less(R.abs(weight), c.operand(0.5)))
        base, weight = R.where(near, start, end), R.where(near, weight, R.subtract(weight, c.operand(1)))
    return R.add(base, _multiply(c, gap, weight))


def _add_scaled(operator: Converter) -> Converter:
    def convert(c: Call, x: Expr, a: Expr, b: Expr, value: Any) -> Expr:
        return R.add(c.operand(x), operator(c, a if value == 1 else _multiply(c, a, value), b))

    return convert


def _sign(c: Call, x: Expr) -> Expr:
    if c.dtype == "bool":
        return x
    x, zero = c.operand(x), c.operand(0)
    return R.subtract(c.operand(R.greater(x, zero)), c.operand(R.less(x, zero)))


def _float_test(operator: Callable[[Expr], Expr]) -> Converter:
    return lambda c, x: operator(c.cast(x, "float64" if dtype_of(x) == "float64" else "float32"))


_FUNCTIONS = "exp log sqrt rsqrt sigmoid tanh erf sin cos tan asin acos atan sinh cosh asinh acosh atanh abs"
_COMPARISONS = {
    "eq": R.equal, "ne": R.not_equal, "lt": R.less, "le": R.less_equal, "gt": R.greater, "ge": R.greater_equal
}  # fmt: skip
POINTWISE: dict[str, Converter] = {
    **{name: _plain(getattr(R, name)) for name in _FUNCTIONS.split()},
    **{name: _rounding(getattr(R, name)) for name in ("floor", "ceil", "trunc", "round")},
    **{f"logical_{name}": _logical(getattr(R, f"logical_{name}")) for name in ("and", "or", "xor", "not")},
    **{
        f"{name}.{kind}": _comparison(operator)
        for name, operator in _COMPARISONS.items()
        for kind in ("Tensor", "Scalar")
    },
    **{
        f"{name}.{kind}": converter
        for name, converter in {
            "add": _scaled(_plain(R.add, R.logical_or)),
            "sub": _scaled(_plain(R.subtract)),
            "mul": _multiply,
            "div": _divide,
            "fmod": lambda c, a, b: R.mod(c.operand(a), _divisor(c, b)),
            "remainder": lambda c, a, b: compounds.floored_remainder(
                c.operand(a), _divisor(c, b), c.operand, c.emit
            ),
            "bitwise_and": _plain(R.bitwise_and, R.logical_and),
            "bitwise_or": _plain(R.bitwise_or, R.logical_or),
            "bitwise_xor": _plain(R.bitwise_xor, R.logical_xor),
        }.items()
        for kind in ("Tensor", "Scalar")
    },
    "div.Tensor_mode": _divide,
    "div.Scalar_mode": _divide,
    "pow.Tensor_Scalar": _power,
    "pow.Tensor_Tensor": _power,
    "pow.Scalar": _power,
    "bitwise_not": _plain(R.bitwise_not, R.logical_not),
    "neg": _plain(R.negative),
    "reciprocal": lambda c, x: _divide(c, 1, x),
    "maximum": _plain(R.maximum, R.logical_or),
    "minimum": _plain(R.minimum, R.logical_and),
    **dict.fromkeys(("lerp.Scalar", "lerp.Tensor"), _lerp),
    "addcmul": _add_scaled(_multiply),
    "addcdiv": _add_scaled(_divide),
    "atan2": _plain(R.atan2),
    "clamp": _clamp,
    "clamp.Tensor": _clamp,
    "hardtanh": _clamp,
    "relu": lambda c, x: R.nn.relu(x),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": lambda c, x, form: R.nn.gelu_tanh(x) if form == "tanh" else R.nn.gelu(x),
    "silu": lambda c, x: R.nn.silu(x),
    "expm1": lambda c, x: compounds.expm1(c.operand(x), c.operand),
    "log1p": lambda c, x: compounds.log1p(c.operand(x), c.operand, c.emit),
    "log2": _by_element(tirx.log2),
    "log10": _by_element(tirx.log10),
    "sign": _sign,
    "apollo.checked": _checked,
    "isnan": _float_test(R.isnan),
    "isinf": _float_test(R.isinf),
    "where.self": lambda c, test, a, b: R.where(c.cast(test, "bool"), c.cast(a, c.dtype), c.cast(b, c.dtype)),
}
