"""Bring an MDH to canonical axes, and name its form."""

from __future__ import annotations

import enum
import itertools
from dataclasses import replace

from apollo_tvm.mdh.contraction import find_contraction
from apollo_tvm.mdh.form import Mdh, Store
from apollo_tvm.mdh.streaming.form import Streamed
from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ONE, ZERO, Axis, Index, Quotient, as_index, product
from relay_passes.expr.scalar import Load, Lookup, Resummed, guarded, not_negative
from relay_passes.expr.term import find, substitute

WINDOW_POINTS = 64  # the most that are unrolled
SHORT_RUN = 8  # fewer contiguous elements than this leave a vector mostly empty


class Form(str, enum.Enum):
    ELEMENTWISE = "element-wise"
    BROADCAST = "broadcast"
    TRANSPOSE = "transpose"
    WINDOW = "window"
    ALL_REDUCE = "all-reduce"
    X_REDUCE = "x-reduce"
    Y_REDUCE = "y-reduce"
    CONTRACTION = "contraction"
    STREAM = "stream"


def canonical(mdh: Mdh) -> Mdh:
    """Split axes until the views are affine, order them as in memory, and merge neighbours."""
    mdh = _without_trivial_folds(mdh)
    parts, stores = split_axes(mdh.axes, mdh.stores)
    mdh = replace(mdh, stores=tuple(stores)).with_axes(parts)
    mdh = _by_whole_tiles(mdh)
    written = mdh.final_stores[0].offset if mdh.final_stores else ZERO
    if all(written.stride(axis) for axis in mdh.kept):
        mdh = replace(mdh, kept=tuple(sorted(mdh.kept, key=lambda axis: -step(written, axis))))
    mdh = replace(mdh, reduced=tuple(axis for axis in memory_order(mdh) if axis in mdh.reduced))
    while pair := _contiguous_pair(mdh):
        outer, inner = pair
        whole = Axis(inner.name + "m", outer.extent * inner.extent)
        mdh = mdh.substituted({outer: ZERO, inner: whole.index}).with_axes({outer: [], inner: [whole]})
    return mdh.renamed({axis: Axis(f"i{n}", axis.extent) for n, axis in enumerate(mdh.axes, 1)})


def _without_trivial_folds(mdh: Mdh) -> Mdh:
    count = product(axis.extent for axis in mdh.reduced)
    if count is ZERO:
        mdh = replace(mdh, stores=tuple(mdh.final_stores), reduced=())
        return mdh.substituted({fold: fold.identity for fold in mdh.folds})
    if count is ONE:
        mdh = mdh.substituted(dict.fromkeys(mdh.reduced, ZERO))
        return replace(mdh, reduced=()).substituted({fold: fold.operand for fold in mdh.folds})
    return mdh


def _by_whole_tiles(mdh: Mdh) -> Mdh:
    """Walk the results of Winograd's method tile by tile, as its products are, even if a side may be odd.

    `y` over `n` in `m[y // 2]` becomes `tile` over `(n + 1) // 2` and `y` over 2, with a guard for the last.
    """
    for quotient in find([] if mdh.reduced else find(mdh.stores, Resummed), Quotient):
        side, axis = quotient.denominator.value or 0, next(iter(quotient.numerator.varies_with), None)
        if axis not in mdh.kept or side != 2 or (shift := (quotient.numerator - axis.index).value) is None:
            continue
        tile = Axis(axis.name + "t", (axis.extent + shift % side).ceildiv(side))
        within = Axis(axis.name + "w", as_index(side))
        at = tile.index * side + within.index - shift % side
        inside = not_negative(at) & not_negative(axis.extent - 1 - at)
        stores = tuple(
            Store(each.buffer, guarded(each.offset, inside), guarded(each.value, inside), inside & each.guard)
            for each in substitute(mdh.stores, {axis: at})
        )
        return _by_whole_tiles(replace(mdh, stores=stores).with_axes({axis: [tile, within]}))
    return mdh


def _contiguous_pair(mdh: Mdh) -> tuple[Axis, Axis] | None:
    indices = find(mdh.stores, Index)
    for outer, inner in (*itertools.pairwise(mdh.kept), *itertools.pairwise(mdh.reduced)):
        if all(index.coefficient(outer) is index.coefficient(inner) * inner.extent for index in indices):
            return outer, inner
    return None


def step(offset: Index, axis: Axis) -> int:
    """About how far `offset` moves with each iteration of `axis`. A gather moves by at least a row."""
    stride = offset.stride(axis)
    if stride is not None:
        return abs(stride.hint)
    moved = substitute([offset], {axis: axis.index + 1})[0]
    gathers = (each for each in offset.children if isinstance(each, Lookup) and axis in each.varies_with)
    return abs(moved.hint - offset.hint) or max(
        [2, *(abs(offset.coefficient(each).hint) for each in gathers)]
    )


def memory_order(mdh: Mdh) -> list[Axis]:
    """All axes, outermost first, in the order that walks the largest input contiguously.

    Windows that slide over each other are in the cache anyway, so each is finished before the next.
    """
    loads = _largest_first(mdh)

    def distance(axis: Axis) -> tuple[float, int]:
        steps = (step(load.offset, axis) for load in loads if axis in load.offset.varies_with)
        return -next(steps, float("inf")), axis.extent.hint

    order = sorted(mdh.axes, key=distance)
    if len(mdh.reduced) > 1 and order[-1] in mdh.reduced and slides(mdh):
        order.sort(key=lambda axis: axis in mdh.reduced)
    return order


def _largest_first(mdh: Mdh) -> list[Load]:
    loads = find(mdh.folds, Load) or mdh.loads
    return sorted(loads, key=lambda load: -product(a.extent for a in mdh.axes if a in load.varies_with).hint)


def slides(mdh: Mdh) -> bool:
    """Whether neighbouring results read some of the same elements, as a convolution's do."""
    offset = next((load.offset for load in _largest_first(mdh)), ZERO)
    steps = {axis: step(offset, axis) for axis in mdh.axes if axis in offset.varies_with}
    ends = {axis: n * axis.extent.hint for axis, n in steps.items()}
    pairs = itertools.product(*([axis for axis in axes if axis in steps] for axes in (mdh.kept, mdh.reduced)))
    return any(steps[kept] < ends[tap] and steps[tap] < ends[kept] for kept, tap in pairs)


def transposed_loads(mdh: Mdh) -> dict[Axis, list[Load]]:
    """Loads that are contiguous along another axis than the output is, by that axis."""
    found: dict[Axis, list[Load]] = {}
    for load in mdh.loads:
        for axis in mdh.kept[:-1]:
            across = load.offset.stride(mdh.kept[-1])
            if load.offset.stride(axis) is ONE and across is not None and abs(across.hint) > 4:
                found.setdefault(axis, []).append(load)
    return found


def form_of(mdh: Mdh) -> Form:
    if isinstance(mdh, Streamed):
        return Form.STREAM
    if not mdh.reduced:
        if transposed_loads(mdh):
            return Form.TRANSPOSE
        everywhere = all(load.varies_with.issuperset(mdh.kept) for load in mdh.loads)
        return Form.ELEMENTWISE if everywhere else Form.BROADCAST
    if not mdh.kept:
        return Form.ALL_REDUCE
    if find_contraction(mdh):
        return Form.CONTRACTION
    innermost = memory_order(mdh)[-1]
    points = product(axis.extent for axis in mdh.reduced).value
    short = all(axis.extent.hint < SHORT_RUN for axis in mdh.reduced)
    if points is not None and points <= WINDOW_POINTS and short and mdh.block is None:
        return Form.WINDOW
    return Form.X_REDUCE if innermost in mdh.reduced else Form.Y_REDUCE
