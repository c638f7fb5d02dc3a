"""A block has no room for a row of open length, so the stages that read one compute it again."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from apollo_tvm.mdh.form import Mdh, Store
from apollo_tvm.schedule.layout import TiledStage, TileGroup
from relay_passes.expr.index import Axis, flatten, product, unflatten
from relay_passes.expr.scalar import TRUE, Buffer, Load, cast, guarded
from relay_passes.expr.term import Term, substitute


def is_unbounded(stage: TiledStage, store: Store) -> bool:
    """Whether the size of what one tile stores is known only at run time."""
    cut = {each.axis for each in stage.cuts}
    return any(
        a.extent.value is None and a not in cut and a in store.offset.varies_with for a in stage.mdh.axes
    )


@lru_cache(maxsize=4096)
def with_open_rows_recomputed(group: TileGroup) -> TileGroup:
    """Before: `e = exp(x - m); s = sum(e)`, and then `y = e / s`
    After:  `s = sum(exp(x - m))`, and then `y = exp(x - m) / s`, where `x` should still be in a cache.
    """
    sources: dict[Buffer, tuple[Store, list[Axis]]] = {}

    def again(term: Term) -> Term:
        if not isinstance(term, Load) or term.buffer not in sources:
            return term
        store, axes = sources[term.buffer]
        point = dict(zip(axes, unflatten(term.offset, [axis.extent for axis in axes]), strict=True))
        return cast(guarded(substitute([store.value], point)[0], term.guard), term.buffer.dtype)

    stages = []
    for stage in group.stages:
        mdh = stage.mdh.rewritten(again) if sources else stage.mdh
        for store in mdh.swept_stores:
            if store.buffer in group.intermediates and is_unbounded(stage, store):
                sources |= {store.buffer: (store, axes)} if (axes := _layout(mdh, store)) else {}
        kept = (s for s in mdh.stores if s.buffer not in sources or s.buffer in group.outputs)
        stages.append(replace(stage, mdh=replace(mdh, stores=tuple(kept))))
    return replace(group, stages=tuple(stages)) if sources else group


def _layout(mdh: Mdh, store: Store) -> list[Axis] | None:
    """The stage's axes, outermost first, if this store alone fills its buffer, once for each point."""
    if store.guard is not TRUE or [each.buffer for each in mdh.stores].count(store.buffer) > 1:
        return None
    axes = sorted(mdh.axes, key=lambda axis: -store.offset.coefficient(axis).hint)
    extents = [axis.extent for axis in axes]
    is_dense = store.offset is flatten([axis.index for axis in axes], extents)
    return axes if is_dense and store.buffer.size is product(extents) else None
