"""The discrete Fourier transform as matmuls. A long one is split into two of about its square root."""

from __future__ import annotations

import math
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import Length, shape_expr, shape_of
from relay_passes.expr.index import ZERO, Index, as_index
from relay_passes.expr.parse import dtype_of

LONGEST_MATRIX = 256  # a side of the table of roots, up to which that is a constant
Complex = tuple[Expr, Expr | None]
"""The real part, and the imaginary one unless that is 0."""


def transform(builder: relax.BlockBuilder, x: Complex, count: Index, sign: int) -> tuple[Expr, Expr]:
    """The first `count` of `sum(x[n] * exp(sign * 2πi * k * n / length))`, along the last axis."""
    *outer, length = shape_of(builder.normalize(x[0]))
    dtype, whole = dtype_of(builder.normalize(x[0])), length.value or 0
    short = max((n for n in range(1, math.isqrt(whole) + 1) if whole % n == 0), default=1)
    if whole <= LONGEST_MATRIX or short == 1:
        return _times(R.matmul, builder, x, _roots(builder, length, count, length, sign, dtype))
    long, last = whole // short, len(outer)

    def swapped(part: Expr) -> Expr:
        return R.permute_dims(part, [*range(last), last + 1, last])

    real, imaginary = (
        p if p is None else swapped(views.reshape(builder, p, [*outer, short, long])) for p in x
    )
    inner = transform(builder, (real, imaginary), as_index(short), sign)
    real, imaginary = map(
        swapped, _times(R.multiply, builder, inner, _roots(builder, long, short, length, sign, dtype))
    )
    real, imaginary = (
        views.take_range(views.reshape(builder, swapped(part), [*outer, length]), last, ZERO, count)
        for part in transform(builder, (real, imaginary), as_index(long), sign)
    )
    return builder.emit(real), builder.emit(imaginary)


def _times(product: Any, builder: relax.BlockBuilder, x: Complex, y: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
    first = builder.emit(x[0])
    real, imaginary = product(first, y[0]), product(first, y[1])
    if x[1] is not None:
        second = builder.emit(x[1])
        real, imaginary = R.subtract(real, product(second, y[1])), R.add(imaginary, product(second, y[0]))
    return builder.emit(real), builder.emit(imaginary)


def _roots(
    builder: relax.BlockBuilder, rows: Length, columns: Length, length: Index, sign: int, dtype: str
) -> tuple[Expr, Expr]:
    """Each is exact where it is 0, since the sign of an imaginary part decides a phase."""

    def table(sides: Any, quarter: int, factor: int) -> te.Tensor:
        def element(row: Any, column: Any) -> Any:
            turned = row * column % sides[2] * 4 + quarter * sides[2]
            angle = turned.astype("float64") * tirx.const(math.pi / 2, "float64") / sides[2].astype("float64")
            value = (tirx.sin(angle) * factor).astype(dtype)
            return tirx.Select(turned % (2 * sides[2]) == 0, tirx.const(0, dtype), value)

        return te.compute([sides[0], sides[1]], element, "roots")

    sides = shape_expr([rows, columns, length])
    return builder.emit_te(table, sides, 1, 1), builder.emit_te(table, sides, 0, sign)
