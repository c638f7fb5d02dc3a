"""Read back the sizes that a graph defines by others, such as the length of a clamped slice."""

from __future__ import annotations

import tvm
from tvm import relax, tirx

from relay_passes.bindings import module_bindings, packed_name
from relay_passes.effects import IDENTITY
from relay_passes.expr.index import Index, Size
from relay_passes.expr.parse import parse_size


def derived_sizes(module: tvm.IRModule) -> dict[Size, Index]:
    definitions: dict[Size, Index] = {}
    shapes: dict[relax.Var, list[tvm.ir.Expr]] = {}
    for binding in module_bindings(module):
        if isinstance(binding, relax.MatchCast):
            pairs = (
                zip(binding.ty.values, shapes[binding.value], strict=True) if binding.value in shapes else ()
            )
            definitions |= {
                Size(size): parse_size(length) for size, length in pairs if isinstance(size, tirx.Var)
            }
        elif packed_name(binding.value) == IDENTITY and isinstance(binding.value.args[-1], relax.ShapeExpr):
            shapes[binding.var] = binding.value.args[-1].values
    return definitions
