"""A stage as `out_view ∘ md_hom(f, (⊗1 … ⊗D)) ∘ inp_view`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from relay_passes.expr.index import ONE, ZERO, Axis, Index, product, unflatten
from relay_passes.expr.scalar import FOLDED, TRUE, Buffer, Fold, Load, Scalar, consulted_by
from relay_passes.expr.term import Term, find, rewrite, substitute


@dataclass(frozen=True, eq=False)
class Store(Term):
    """An output view: `buffer[offset] = value` wherever `guard` holds."""

    buffer: Buffer
    offset: Index
    value: Scalar
    guard: Scalar

    @property
    def children(self) -> Sequence[Term]:
        return self.buffer, self.offset, self.value, self.guard

    def rebuild(self, children: Sequence[Any]) -> Term:
        return type(self)(*children)


@dataclass(frozen=True, eq=False)
class AtomicAdd(Store):
    """`buffer[offset] += value`, from many tiles at once, into a buffer that the launch clears first."""


def store(buffer: Buffer, offset: Index, value: Scalar) -> Store:
    return Store(buffer, offset, value, TRUE)


@dataclass(frozen=True)
class Mdh:
    """`kept` axes combine by concatenation, and `reduced` ones by the operator of each `Fold`.

    The input views are the offsets of the `Load`s in the stores' values.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    stores: tuple[Store, ...]
    block: tuple[Axis, int] | None = None
    """A reduced axis that is folded only within runs of this length, each a partial result."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.kept + self.reduced

    @property
    def iterations(self) -> int:
        return product(axis.extent for axis in self.axes).hint

    @cached_property
    def folds(self) -> list[Fold]:
        return find(self.stores, Fold)

    @cached_property
    def loads(self) -> list[Load]:
        return find(self.stores, Load)

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *self.stores]

    @cached_property
    def inputs(self) -> list[Buffer]:
        return list(dict.fromkeys([*(load.buffer for load in self.loads), *self.consulted]))

    @cached_property
    def consulted(self) -> list[Buffer]:
        """The inputs that are read whole, but only for a result that is not finite."""
        return consulted_by(self.stores)

    @cached_property
    def outputs(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def swept_stores(self) -> list[Store]:
        """By-products of the prologue: they are written at every point, not once per fold."""
        varying = (s for s in self.stores if not s.offset.varies_with.isdisjoint(self.reduced))
        return [store for store in varying if FOLDED not in store.varies_with]

    @cached_property
    def final_stores(self) -> list[Store]:
        return [store for store in self.stores if store not in self.swept_stores]

    def substituted(self, replacements: Mapping[Any, Term]) -> Mdh:
        return replace(self, stores=tuple(substitute(self.stores, replacements)))

    def rewritten(self, change: Callable[[Any], Term]) -> Mdh:
        return replace(self, stores=tuple(rewrite(self.stores, change)))

    def with_axes(self, parts: Mapping[Axis, Sequence[Axis]]) -> Mdh:
        """The same stores, with some axes replaced in the lists of axes."""

        def expand(axes: Sequence[Axis]) -> tuple[Axis, ...]:
            return tuple(part for axis in axes for part in parts.get(axis, [axis]))

        return replace(self, kept=expand(self.kept), reduced=expand(self.reduced))

    def renamed(self, names: Mapping[Axis, Axis]) -> Mdh:
        mdh = self.substituted({old: new.index for old, new in names.items()})
        return mdh.with_axes({old: [new] for old, new in names.items()})

    def merged(self, axes: Sequence[Axis], name: str) -> tuple[Mdh, Axis]:
        """Several axes as one. Views that do not walk them contiguously gain divisions."""
        whole = Axis(name, product(axis.extent for axis in axes))
        real = [axis for axis in axes if axis.extent is not ONE]
        values = dict(zip(real, unflatten(whole.index, [axis.extent for axis in real]), strict=True))
        parts = {axis: [whole] if axis is axes[-1] else [] for axis in axes}
        return self.substituted({axis: values.get(axis, ZERO) for axis in axes}).with_axes(parts), whole
