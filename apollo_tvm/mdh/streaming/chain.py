"""Find the stages from one product to another, and write them as one expression with nested folds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from apollo_tvm.mdh.contraction import is_weight
from apollo_tvm.mdh.form import Mdh, Store
from relay_passes.classify import factors
from relay_passes.expr.axes import digits
from relay_passes.expr.index import Axis, Index, product, unflatten
from relay_passes.expr.scalar import FOLDED, TRUE, Apply, Buffer, Load, Lookup, Scalar, guarded
from relay_passes.expr.term import Term, expand, find, substitute
from relay_passes.refusal import Refusal

MOST_STAGES = 12


class CannotStream(Exception):
    def __init__(self, detail: str) -> None:
        self.refusal = Refusal("stream", detail)


@dataclass(frozen=True)
class Chain:
    """Stages by their numbers. `source` writes the scores, and `sink` multiplies them away."""

    source: int
    sink: int
    members: frozenset[int]
    scores: frozenset[Buffer]


@dataclass(frozen=True)
class Nested:
    mdh: Mdh
    """Its reduced axes are the key and the depth."""
    replaced: frozenset[int]
    copied: frozenset[int]
    """Stages that are computed in it too, and can go if nothing else reads them."""


class Stages:
    def __init__(self, mdhs: Sequence[Mdh], live: Collection[Buffer]) -> None:
        self.mdhs, self.live = mdhs, live
        self.writer = {buffer: n for n, mdh in enumerate(mdhs) for buffer in mdh.outputs}
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        for n, mdh in enumerate(mdhs):
            for buffer in mdh.inputs:
                self.readers[buffer].append(n)

    def chains(self) -> Iterator[Chain]:
        for n, mdh in enumerate(self.mdhs):
            if _multiplies_tensors(mdh) and (chain := self._chain_from(n)):
                yield chain

    def _chain_from(self, source: int) -> Chain | None:
        size = _points(self.mdhs[source].kept)
        scores, members, sinks = list(self.mdhs[source].outputs), {source}, []
        for buffer in scores:
            for n in (n for n in self.readers[buffer] if n not in members):
                members.add(n)
                mdh = self.mdhs[n]
                if len(members) > MOST_STAGES:
                    return None
                if _points(mdh.axes) is size:
                    scores += [each for each in mdh.outputs if each.size is size]
                else:
                    sinks.append(n)
        if len(sinks) != 1 or not self.mdhs[sinks[0]].folds:
            return None
        terms = find([store for n in members for store in self.mdhs[n].stores], Apply)
        decays = any(term.op == "exp" for term in terms)
        return Chain(source, sinks[0], frozenset(members), frozenset(scores)) if decays else None

    def nested(self, chain: Chain) -> Nested:
        if any(buffer in self.live for buffer in chain.scores):
            raise CannotStream("the scores are needed elsewhere")
        sink, key = self.mdhs[chain.sink].merged(self.mdhs[chain.sink].reduced, "key")
        if sink.swept_stores:
            raise CannotStream("the second product also stores an operand")
        depth = Axis("depth", _points(self.mdhs[chain.source].reduced))
        after = self._after(chain)
        replaced, copied = {chain.sink}, set()
        placed: dict[Buffer, Store] = {}

        def define(term: Term) -> Term | None:
            if not isinstance(term, Load) or (n := self.writer.get(term.buffer)) is None:
                return None
            if n not in after:
                if not self._is_cheap_mask(n, term, key, chain):
                    return None
                copied.add(n)
            elif term.guard is not TRUE or find([term.offset], Lookup):
                raise CannotStream("the scores are padded or gathered")
            mdh = self.mdhs[n]
            bound = depth if n == chain.source else key
            if mdh.reduced:
                if _points(mdh.reduced) is not bound.extent:
                    raise CannotStream("the reductions go along different axes")
                mdh, _ = mdh.merged(mdh.reduced, bound.name)
            store = next(each for each in mdh.stores if each.buffer is term.buffer)
            if (point := _point(mdh, store, term.offset)) is None:
                if n in after:
                    raise CannotStream("a stage stores through a view that is no permutation")
                return None
            if n in after:
                replaced.add(n)
                if term.buffer not in chain.scores:
                    if key in term.offset.varies_with:
                        raise CannotStream("the reductions go along different axes")
                    placed.update((each.buffer, each) for each in substitute(mdh.final_stores, point))
            return guarded(substitute([store.value], point)[0], term.guard)

        stores = expand(sink.stores, define)
        if not chain.members <= replaced:
            raise CannotStream("the scores are needed elsewhere")
        for buffer in (b for n in sorted(replaced - {chain.sink}) for b in self.mdhs[n].outputs):
            if buffer in self.live or not replaced.issuperset(self.readers[buffer]):
                if buffer not in placed or digits(placed[buffer].offset, sink.kept, buffer.size) is None:
                    raise CannotStream("a result on the way is needed elsewhere")
                stores += expand([placed[buffer]], define)
        return Nested(Mdh(sink.kept, (key, depth), tuple(stores)), frozenset(replaced), frozenset(copied))

    def _after(self, chain: Chain) -> set[int]:
        """The stages before the sink that depend on the scores."""
        found, pending = {chain.source}, [chain.source]
        while pending:
            for n in (n for buffer in self.mdhs[pending.pop()].outputs for n in self.readers[buffer]):
                if n < chain.sink and n not in found:
                    found.add(n)
                    pending.append(n)
        return found

    def _is_cheap_mask(self, n: int, read: Load, key: Axis, chain: Chain) -> bool:
        """Whether it spreads positions or short tensors over rows and keys, which is better never stored."""
        mdh = self.mdhs[n]
        if mdh.reduced or key not in read.offset.varies_with or len(mdh.stores) > 1:
            return False
        if read.buffer in self.mdhs[chain.source].inputs and any(
            read.buffer in fold.varies_with for fold in self.mdhs[chain.source].folds
        ):
            return False
        spread = all(each.size.hint * key.extent.hint <= read.buffer.size.hint for each in mdh.inputs)
        return spread and not find(mdh.stores, Lookup)


def _multiplies_tensors(mdh: Mdh) -> bool:
    if len(mdh.folds) != 1 or mdh.swept_stores or not mdh.iterations:
        return False
    fold = mdh.folds[0]
    operands: Sequence[Scalar] = factors(fold.operand) or ()
    summed = fold.op == "add" and fold.dtype == "float32"
    return summed and bool(operands) and not any(map(is_weight, operands))


def _points(axes: Sequence[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def _point(mdh: Mdh, store: Store, offset: Index) -> dict[Axis, Index] | None:
    """The iteration that writes an element."""
    axes = mdh.kept if FOLDED in store.varies_with else mdh.axes
    order = digits(store.offset, axes, store.buffer.size)
    if order is None or store.guard is not TRUE:
        return None
    return dict(zip(order[::-1], unflatten(offset, [axis.extent for axis in order[::-1]]), strict=True))
