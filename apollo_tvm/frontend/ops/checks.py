"""Check a tensor's elements inside the kernel that reads them."""

from __future__ import annotations

from tvm import relax, te, tirx

from relay_passes.expr.parse import CHECKED


def checked(builder: relax.BlockBuilder, x: relax.Expr, holds: relax.Expr, complaint: str) -> relax.Expr:
    """`x`, but the call fails with the `complaint` if an element is read where `holds` is false."""

    def check(values: te.Tensor, tests: te.Tensor) -> te.Tensor:
        return te.compute(
            values.shape,
            lambda *i: tirx.call_pure_extern(values.dtype, CHECKED, values(*i), tests(*i), complaint),
            CHECKED,
        )

    return builder.emit_te(check, builder.emit(x), builder.emit(holds), primfunc_name_hint=CHECKED)
