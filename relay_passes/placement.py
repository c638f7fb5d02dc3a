"""Where in a micro-graph's one iteration space each of its operations is evaluated.

This is the legality test of a merge, and also the recipe from which the MDH is composed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from relay_passes.expr.axes import inverse
from relay_passes.expr.index import Axis, Index
from relay_passes.expr.scalar import TRUE, Buffer, Fold, Load, Scalar, guarded, index_of, index_value
from relay_passes.expr.term import Term, find, substitute
from relay_passes.operations import Operation
from relay_passes.refusal import Refusal

MAX_EVALUATIONS = 4  # of one operation per point; it keeps chains of stencils from exploding
MAX_OFFSET_TERMS = 500  # views of open sizes that do not cancel multiply an offset's length


@dataclass(frozen=True)
class Site:
    """An element of a tensor, as a function of the iteration point."""

    offset: Index
    guard: Scalar = TRUE
    in_fold: bool = False


@dataclass(frozen=True)
class Placement:
    position: Axis
    reduced: tuple[Axis, ...]
    pushed: Mapping[Buffer, Site]
    """The reduction and its epilogue: each is evaluated at the one site that the fold fixes."""
    sites: Mapping[Buffer, Collection[Site]]
    stores: Mapping[Buffer, Site]


def place(operations: Sequence[Operation], outputs: Collection[Buffer]) -> Placement | Refusal:
    """Place operations, given in topological order, so that each output is written exactly once."""
    anchors = [operation for operation in operations if operation.primitive.folds]
    if len(anchors) > 1:
        return Refusal("two-reductions", "a micro-graph holds one reduction")
    space = (anchors or operations)[-1].primitive
    here = Site(space.position.index)
    pushed = _push(operations, {anchors[0].result: here}) if anchors else {}
    if isinstance(pushed, Refusal):
        return pushed
    members = {operation.result for operation in operations}
    if reader := next((o for o in operations if not members.isdisjoint(o.primitive.consulted)), None):
        return Refusal("shared", f"{reader.name} needs its input whole, in case a result is not finite")
    sites: dict[Buffer, dict[Site, None]] = {buffer: {site: None} for buffer, site in pushed.items()}
    stores = {buffer: site for buffer, site in pushed.items() if buffer in outputs}
    for operation in reversed(operations):
        result, primitive = operation.result, operation.primitive
        if result not in sites and result.size is space.position.extent:
            sites[result] = {here: None}
        wanted = sites.setdefault(result, {})
        if result in outputs and result not in stores:
            once = [site for site in wanted if _covers(site, space.position, space.reduced, result)]
            if not once:
                return Refusal(
                    "shared", f"{operation.name} is needed whole elsewhere, but not visited once here"
                )
            stores[result] = once[0]
        if len(wanted) > (MAX_EVALUATIONS if primitive.work else 16 * MAX_EVALUATIONS):
            return Refusal("recompute", f"{operation.name} would be computed {len(wanted)} times per element")
        folded = _folded_loads(primitive.value)
        for load in primitive.loads:
            if load.buffer in members and load.buffer not in pushed:
                for site in wanted:
                    read = _read_site(load, primitive.position, site, load in folded)
                    if _terms(read.offset) > MAX_OFFSET_TERMS:
                        return Refusal("size", f"the index that {operation.name} reads would be too long")
                    sites.setdefault(load.buffer, {})[read] = None
    return Placement(space.position, space.reduced, pushed, sites, stores)


@lru_cache(maxsize=1 << 14)
def _read_site(load: Load, position: Axis, site: Site, folded: bool) -> Site:
    """What `load` reads when its operation is evaluated at `site`."""
    probes = substitute([index_value(load.offset), load.guard], {position: site.offset})
    offset, guard = (guarded(probe, site.guard) for probe in probes)
    return Site(index_of(offset) or load.offset, site.guard & guard, site.in_fold or folded)


@lru_cache(maxsize=1 << 14)
def _terms(term: Term) -> int:
    return 1 + sum(map(_terms, term.children))


@lru_cache(maxsize=1 << 12)
def _folded_loads(value: Scalar) -> frozenset[Load]:
    return frozenset(find(find([value], Fold), Load))


def _covers(site: Site, position: Axis, reduced: tuple[Axis, ...], buffer: Buffer) -> bool:
    axes = (position, *reduced) if site.in_fold else (position,)
    return site.guard is TRUE and inverse(site.offset, axes, buffer.size) is not None


def _push(operations: Sequence[Operation], pushed: dict[Buffer, Site]) -> dict[Buffer, Site] | Refusal:
    for operation in operations:
        primitive = operation.primitive
        reads = [load for load in primitive.loads if load.buffer in pushed]
        found = {_reader_site(load, primitive.position, pushed[load.buffer]) for load in reads}
        if None in found or len(found) > 1:
            return Refusal("no-rule", f"{operation.name} needs more than one element of the reduction")
        pushed.update((operation.result, site) for site in found if site)
    return pushed


@lru_cache(maxsize=1 << 14)
def _reader_site(load: Load, position: Axis, source: Site) -> Site | None:
    back = inverse(load.offset, (position,), load.buffer.size) if load.guard is TRUE else None
    return back and Site(substitute([back[1]], {back[0]: source.offset})[0])
