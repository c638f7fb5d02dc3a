"""Make the constants that kernels read in panels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm import relax, te

from apollo_tvm.codegen.tensor_expression import TensorExpression
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.schedule.packing import Packing
from relay_passes.bindings import array_of, as_constant, is_deferred
from relay_passes.deferred import Deferred
from relay_passes.expr.index import Axis
from relay_passes.expr.scalar import Buffer, Weight
from relay_passes.expr.term import substitute


class PackedWeights:
    """Packs a weight once for each layout, whichever kernel, or variant of the model, asks for it."""

    def __init__(self) -> None:
        self._made: dict[Any, relax.Expr] = {}

    def constant(self, packing: Packing, sources: Mapping[Buffer, relax.Expr]) -> relax.Expr:
        groups = packing.batch, packing.depth, packing.columns
        names: dict[Any, Any] = {a: Axis(f"a{n}", a.extent).index for n, a in enumerate(sum(groups, ()))}
        names |= {b: Weight(f"w{n}", b.dtype, b.size) for n, b in enumerate(sources)}
        layout = tuple(tuple(axis.extent for axis in axes) for axes in groups), packing.width, packing.group
        key = *substitute([packing.value], names), layout, packing.buffer.dtype, *sources.values()
        if key not in self._made:
            arrays = {buffer: array_of(each) for buffer, each in sources.items()}
            is_later = any(map(is_deferred, sources.values()))
            array = _deferred(packing, arrays) if is_later else packing.array(arrays)
            self._made[key] = as_constant(array, is_own=True)
        return self._made[key]


def _deferred(packing: Packing, arrays: Mapping[Buffer, Any]) -> Any:
    computation = Computation((packing.as_stage(),), (packing.buffer,))

    def write(builder: relax.BlockBuilder, *operands: relax.Expr) -> relax.Expr:
        written = TensorExpression(computation)
        shapes = ([n.hint for n in written.shapes[buffer]] for buffer in computation.inputs)
        function = builder.add_func(
            te.create_prim_func(written.arguments).without_attr("global_symbol"), "panels"
        )
        shaped = relax.Tuple(list(map(relax.op.reshape, operands, shapes)))
        return relax.call_tir(function, shaped, ty)

    ty = relax.TensorType([packing.buffer.size.hint], packing.buffer.dtype)
    return Deferred(ty, write, [arrays[buffer] for buffer in computation.inputs])
