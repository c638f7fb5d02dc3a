"""The one parser from TVM's expressions to ours."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relay_passes.expr import scalar
from relay_passes.expr.index import Axis, Index, Least, Size, as_index, flatten
from relay_passes.expr.scalar import TRUE, Buffer, Scalar
from relay_passes.expr.term import find, rewrite, walk

_OPERATORS = {
    tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul", tirx.Div: "div", tirx.Mod: "mod",
    tirx.FloorDiv: "floordiv", tirx.FloorMod: "floormod", tirx.Min: "min", tirx.Max: "max",
    tirx.LT: "lt", tirx.LE: "le", tirx.EQ: "eq", tirx.And: "and", tirx.Or: "or",
    tirx.BitwiseAnd: "bitwise_and", tirx.BitwiseOr: "bitwise_or", tirx.BitwiseXor: "bitwise_xor",
    tirx.LShift: "shift_left", tirx.RShift: "shift_right",
}  # fmt: skip
VALUE_TYPES = frozenset(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()
)
PUT = "put"  # `put(base[i], value)` as a primitive's value: that is stored in `base[i]`, and not in a result
BELOW = "below"  # `below(i, limit)` is `i`, checked
CHECKED = "checked"  # `checked(value, holds, complaint)` is a `Checked`
RESUMMED = "resummed"  # `resummed(value, summand)` is a `Resummed`
SUMMED = "summed"  # `summed(name, extent)` is an axis of such a summand
ZERO_DIVISOR = "an integer is divided by zero"
_DIVISIONS = ("div", "mod", "floordiv", "floormod")


class Unreadable(Exception):
    """The TIR says something that our expressions cannot."""


def dtype_of(typed: Any) -> str:
    """The element type of a TVM expression, buffer or tensor, as text."""
    dtype = typed.ty.dtype
    return str(getattr(dtype, "dtype", dtype))


def parse_size(expr: Any) -> Index:
    """An integer expression whose variables are all sizes."""
    return Parser({}, {}).index(expr)


def parse_shape(shape: Sequence[Any]) -> tuple[Index, ...]:
    return tuple(map(Parser({}, {}).index, shape))


class Parser:
    """Reads expressions, given what their variables and buffers stand for."""

    def __init__(self, variables: Mapping[Any, Index], buffers: Mapping[Any, Buffer]) -> None:
        self._variables = variables
        self._buffers = buffers
        self._bound: dict[Any, Scalar] = {}
        self._summed: dict[Axis, None] = {}
        self._done: dict[tuple[Any, Scalar], Scalar] = {}

    def index(self, expr: Any) -> Index:
        if isinstance(expr, tirx.IntImm):
            return as_index(expr.value)
        if type(expr) is tirx.Var and expr not in self._bound and dtype_of(expr) == "int64":
            return self._variables.get(expr) or Size(expr).index
        index = scalar.index_of(self.scalar(expr))
        if index is None:  # lengths are checked to be positive, even where their formula does not show it
            index = scalar.index_of(rewrite([self.scalar(expr)], _as_quotient)[0])
        if index is None:
            raise Unreadable(f"the size {expr} is not plain integer arithmetic")
        return index

    def scalar(self, expr: Any, guard: Scalar = TRUE) -> Scalar:
        """The value of `expr`, which is needed only where `guard` holds."""
        key = (expr.__chandle__(), guard)
        if key not in self._done:
            if dtype_of(expr) not in VALUE_TYPES:
                raise Unreadable(f"it computes in {dtype_of(expr)}")
            self._done[key] = self._parse(expr, guard)
        return self._done[key]

    def _parse(self, expr: Any, guard: Scalar) -> Scalar:
        def read(part: Any) -> Scalar:
            return self.scalar(part, guard)

        if op := _OPERATORS.get(type(expr)):
            if op in _DIVISIONS and not scalar.is_float(dtype_of(expr)):
                return scalar.apply(op, read(expr.a), _divisor(read(expr.b), guard))
            return (scalar.shift if op.startswith("shift") else scalar.apply)(op, read(expr.a), read(expr.b))
        match expr:
            case tirx.IntImm() | tirx.FloatImm():
                return scalar.constant(expr.value, dtype_of(expr))
            case tirx.Var() if expr in self._bound:
                return self._bound[expr]
            case tirx.Var() if dtype_of(expr) in ("int32", "int64"):
                index = self._variables.get(expr) or Size(expr).index
                return scalar.index_value(index, dtype_of(expr))
            case tirx.GT():
                return read(expr.a) > read(expr.b)
            case tirx.GE():
                return read(expr.a) >= read(expr.b)
            case tirx.NE():
                return ~scalar.apply("eq", read(expr.a), read(expr.b))
            case tirx.Not():
                return ~read(expr.a)
            case tirx.BitwiseNot():
                return scalar.apply("not" if dtype_of(expr) == "bool" else "bitwise_not", read(expr.a))
            case tirx.Cast():
                return scalar.cast(read(expr.value), dtype_of(expr))
            case tirx.Select():
                condition = read(expr.condition)
                sides = (expr.true_value, condition), (expr.false_value, ~condition)
                return scalar.select(condition, *(self._side(side, taken, guard) for side, taken in sides))
            case tirx.Let():
                self._bound[expr.var] = read(expr.value)
                return read(expr.body)
            case tvm.ir.TensorLoad() if expr.source in self._buffers:
                return self._load(expr, guard)
            case tvm.ir.Call() if isinstance(expr.op, tvm.ir.Op):
                return self._call(expr.op.name.rpartition(".")[2], expr.args, guard)
        raise Unreadable(f"it uses {type(expr).__name__}")

    def _side(self, expr: Any, taken: Scalar, guard: Scalar) -> Scalar:
        """One side of a `Select`. Its checks count only where it is taken.

        TVM also simplifies a side's indices as if it were taken, so elsewhere they may leave the tensor.
        """
        value = self.scalar(expr, guard)
        if any(isinstance(term, scalar.Lookup | scalar.Checked) for term in walk([value])):
            return self.scalar(expr, guard & taken)
        if find([taken], scalar.Load) or not find([value], scalar.Load):
            return value
        reads: list[Any] = []
        tvm_ffi.structural_walk(expr, (tvm.ir.TensorLoad, reads.append))
        places = (
            (scalar.index_of(self.scalar(position, guard)), self.index(length))
            for read in reads
            for position, length in zip(read.indices, read.source.shape, strict=True)
        )
        inside = all(position is None or position.within(length) for position, length in places)
        return value if inside else self.scalar(expr, guard & taken)

    def _load(self, expr: Any, guard: Scalar) -> Scalar:
        shape = [self.index(extent) for extent in expr.source.shape]
        coordinates = []
        for position, limit in zip(expr.indices, shape, strict=True):
            value = self.scalar(position, guard)
            coordinates.append(scalar.index_of(value) or scalar.coordinate(value, limit, guard))
        return scalar.load(self._buffers[expr.source], flatten(coordinates, shape), guard)

    def _call(self, name: str, arguments: Sequence[Any], guard: Scalar) -> Scalar:
        if name == "if_then_else":
            condition = self.scalar(arguments[0], guard)
            if_true = self.scalar(arguments[1], guard & condition)
            return scalar.select(condition, if_true, self.scalar(arguments[2], guard & ~condition))
        if name == "call_pure_extern" and arguments[0].value in (PUT, BELOW, CHECKED, RESUMMED, SUMMED):
            return self._ours(arguments[0].value, arguments[1:], guard)
        if name not in scalar.MATH_FUNCTIONS | scalar.EXACT_FUNCTIONS | {"likely", "rsqrt", "round"}:
            raise Unreadable(f"it calls {name}")
        operands = [self.scalar(argument, guard) for argument in arguments]
        if name == "likely":
            return operands[0]
        if not scalar.is_float(operands[0].dtype):
            raise Unreadable(f"it calls {name} on {operands[0].dtype}")
        if name == "rsqrt":
            return 1 / scalar.apply("sqrt", operands[0])
        return scalar.apply("nearbyint" if name == "round" else name, *operands)

    def _ours(self, name: str, arguments: Sequence[Any], guard: Scalar) -> Scalar:
        """A call that stands for one of our terms, which TIR lacks."""
        if name == SUMMED:
            self._summed[axis := Axis(arguments[0].value, self.index(arguments[1]))] = None
            return scalar.index_value(axis.index)
        first = self.scalar(arguments[0], guard)
        if name == BELOW:
            return scalar.index_value(scalar.coordinate(first, self.index(arguments[1]), guard))
        if name == RESUMMED:
            return scalar.resummed(first, self.scalar(arguments[1]), sorted(self._summed, key=str), guard)
        second = self.scalar(arguments[1], guard)
        if name == CHECKED:
            return scalar.checked(first, second, guard, arguments[2].value)
        return scalar.apply(PUT, first, second)


def _divisor(value: Scalar, guard: Scalar) -> Scalar:
    """An integer divisor, checked. A size is 0 only in the indices of a tensor that nothing reads."""
    if isinstance(value, scalar.IndexValue):
        return value
    return scalar.checked(value, scalar.cast(value, "bool"), guard, ZERO_DIVISOR)


def _as_quotient(term: Any) -> Any:
    """For `rewrite`: take a size that divides another to be positive."""
    if not isinstance(term, scalar.Apply) or term.op not in ("floordiv", "floormod"):
        return term
    a, b = map(scalar.index_of, term.operands)
    if a is None or b is None or b.varies_with:
        return term
    return scalar.index_value(a // b if term.op == "floordiv" else a % b, term.dtype)


def size_expression(size: Index, variable: Callable[[Any], Any] = lambda size: size.variable) -> Any:
    """Write an index as one TVM expression. `variable` gives that of each size, and of each axis."""

    def atom(factor: Any) -> Any:
        if isinstance(factor, Size | Axis):
            return variable(factor).astype("int64")
        a, b = (size_expression(child, variable) for child in factor.children)
        return tirx.Min(a, b) if isinstance(factor, Least) else a // b

    terms = (math.prod(map(atom, atoms), start=tirx.const(c, "int64")) for atoms, c in size.terms)
    return sum(terms, tirx.const(0, "int64"))
