"""Lengths such as `min(n, 8)`, as sizes of their own. Every later step then sees plain polynomials."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import tvm
from tvm import relax, tirx

from apollo_tvm.frontend.sizes.checks import where_sizes_are_known
from apollo_tvm.frontend.sizes.lengths import shape_expr
from relay_passes.effects import IDENTITY
from relay_passes.expr.index import ZERO, Index, Least, Quotient, Size, greatest, least, product
from relay_passes.expr.term import find, substitute

_LONGEST_NAME, _LARGEST_PART, _LARGEST_STEP = 80, 64, 8
Members = frozenset[Index]


class DerivedSizes:
    def __init__(self) -> None:
        self._definitions: dict[Size, Index] = {}
        self._named: dict[Index, Index] = {}
        self._members: dict[Index, Members] = {}
        self.settled: dict[Members, Index] = {}
        """For lengths that are broadcast together, the one that the rest of the graph takes to win."""
        self.solved: dict[Index, Index] = {}
        """For a clamped length, the polynomial that a later reshape needs it to equal."""
        self.multiples: dict[Index, tuple[Index, str]] = {}
        """For a length `n` that a later node splits into parts of 8, `8 * (n // 8)` and that node."""

    @property
    def facts(self) -> int:
        """How much later nodes have told about the lengths of earlier ones."""
        return len(self.settled) + len(self.solved) + len(self.multiples)

    def expanded(self, length: Index) -> Index:
        return substitute([length], self._definitions)[0] if self._definitions else length

    def named(self, length: Index, name: str = "") -> Index:
        """`length` must not be negative."""
        if not find([length], Least):
            return length
        definition = self.expanded(length)
        if definition not in self._named and find([definition], Least):
            size = Size(tirx.Var((name or _spelled(length))[:_LONGEST_NAME], "int64"))
            self._definitions[size], self._named[definition] = definition, size.index
        return self._named.get(definition, definition)

    def broadcast(self, lengths: Collection[Index]) -> Index:
        """The length that is not 1, if there is one."""
        members = frozenset(each for length in lengths for each in self._members.get(length, [length]))
        if members in self.settled:
            return self.settled[members]
        ordered = sorted(members, key=str)
        longest, shortest = (functools.reduce(pick, ordered) for pick in (greatest, least))
        result = self.named(longest * least(shortest, 1), f"max({', '.join(map(str, ordered))})")
        self._members.setdefault(result, members)
        return result

    def settle(self, first: Sequence[Index], second: Sequence[Index]) -> None:
        """The two shapes hold equally many elements.

        If one has `max(n, m)` where the other has `n`, then `n` is never the one that is broadcast.
        """
        for own, other in ((first, second), (second, first)):
            only_there, winners = set(find(other, Size)) - set(find(own, Size)), {}
            for size in set(find(own, Size)) - set(find(other, Size)):
                members = self._members.get(size.index, frozenset())
                parts = [*members, *(each for each, fewer in self._members.items() if fewer < members)]
                fitting = (part for part in parts if only_there.issuperset(find([part], Size)))
                winners[size] = min(fitting, key=str, default=size.index)
            # Or another length could take up the difference.
            if product(substitute(own, winners)) is product(other):
                for size, part in winners.items():
                    self.settled.setdefault(self._members[size.index], part)
        if all(length.value != -1 for length in (*first, *second)):
            self._solve(product(first), product(second))

    def split(self, own: Sequence[Index], parts: Sequence[Index], reshape: str) -> None:
        """A tensor of the shape `own` is reshaped. Perhaps only its whole multiples have as many elements."""
        if (count := product(parts)) is product(own):
            return
        found = {}
        for length in (each for each in own if each.value is None and count.exact_quotient(each) is None):
            wholes = (n * (length // n) for n in range(2, _LARGEST_PART + 1))
            if (whole := next((each for each in wholes if count.exact_quotient(each)), None)) is not None:
                found[length] = whole
        if product(found.get(length, length) for length in own) is count:
            self.multiples |= {length: (whole, reshape) for length, whole in found.items()}

    def join(self, first: Index, second: Index, concatenation: str) -> None:
        """Two lengths must be equal. If they count the even rows and the odd ones, all rows are pairs."""
        for down, up in ((first, second), (second, first)):
            for quotient in (each for each in find([down], Quotient) if each.index is down):
                for step in (n for n in range(2, _LARGEST_STEP + 1) if quotient.denominator % n is ZERO):
                    length = quotient.numerator // (quotient.denominator // step)
                    if length.ceildiv(step) is up:
                        self.multiples[length] = step * down, concatenation

    def _solve(self, own: Index, other: Index) -> None:
        clamped = [size for size in find([own, other], Size) if size in self._definitions]
        if len(clamped) == 1 and (factor := (own - other).stride(size := clamped[0])) not in (None, ZERO):
            length = (other - own + factor * size.index).exact_quotient(factor)
            if (
                length is not None
                and length.value is None
                and not find([length], Least)
                and size not in find([length], Size)
            ):
                self.solved.setdefault(self._definitions[size], length)

    def defined_in(self, module: tvm.IRModule) -> tvm.IRModule:
        """Bind each as soon as it can be, for no kernel reaches across such a binding."""

        def define(known: set[Size], new: set[Size], _: object) -> list[relax.Binding]:
            due = {
                size: definition
                for size, definition in self._definitions.items()
                if known.issuperset(sources := find([definition], Size)) and not new.isdisjoint(sources)
            }
            if not due:
                return []
            # Behind a call, or TVM would put the definitions back in their place.
            lengths, ty = (
                relax.Var("derived", relax.ShapeType(ndim=len(due))),
                relax.ShapeType([size.variable for size in due]),
            )
            call = relax.call_pure_packed(IDENTITY, shape_expr(list(due.values())), ty_args=lengths.ty)
            return [relax.VarBinding(lengths, call), relax.MatchCast(relax.Var("sizes", ty), lengths, ty)]

        return where_sizes_are_known(module, define) if self._definitions else module


def _spelled(length: Index) -> str:
    (atom, *_) = length.children
    return (
        f"max({-atom.first}, {-atom.second})"
        if isinstance(atom, Least) and length is -atom.index
        else str(length)
    )
