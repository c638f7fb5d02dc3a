"""Compute only the tokens that can change a result.

Each tensor of rows gets a *twin* that holds the kept tokens alone. An operation that treats every row alike
runs once on the rows of all samples, so that its products stay large. One that pairs tokens, or sums over
them, runs for each sample on that sample's rows. Whatever reads a twin in any other way must take only a few
rows, or multiply them by a mask, and so says which tokens are wanted.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import relax, tirx

from relay_passes.classify import factors, is_copy
from relay_passes.expr.index import SIZE_HINT, Axis, Index, flatten, product
from relay_passes.expr.scalar import FALSE, Buffer, Load, Scalar, constant, coordinate, load, select
from relay_passes.expr.term import Term, rewrite, substitute
from relay_passes.needed.masks import CannotSkip, Masks, gate_of
from relay_passes.needed.nests import (
    Nest,
    axes_in,
    inlined,
    nest_of,
    new_tensor,
    operation_of,
    place_in,
)
from relay_passes.needed.packed import Counted, RowPacking
from relay_passes.needed.proof import Proof
from relay_passes.needed.tokens import Place, Role, Rows, Tokens
from relay_passes.operations import Operation

TYPICAL_TOKENS = SIZE_HINT // 2  # of one sample
MOST_INLINED = 8  # operations between a mask and the reader that relies on it


@dataclass(frozen=True)
class Rewritten:
    operations: Sequence[Operation]
    packing: RowPacking
    for_each_sample: Collection[Buffer]
    """The results of the operations that run once for each sample, and all the parts that those read."""


class Padding:
    """Making one finds the twins, which is quick. `rewritten` proves that they suffice, and writes them."""

    def __init__(self, tokens: Tokens, masks: Masks, live: Collection[Buffer]) -> None:
        self._tokens, self._masks, self._tensors, self._live = tokens, masks, tokens.tensors, live
        self._by_sample: dict[Buffer, bool] = dict.fromkeys(tokens.starts, False)
        """For each tensor with a twin, whether samples take turns to compute it."""
        self._wanted: list[Scalar] = []
        self._gated: set[Buffer] = set()
        self._opened: set[Buffer] = set()
        self._exits: dict[Buffer, Nest] = {}
        """The operations that read twins, but compute their whole result."""
        self._find_twins()
        for result in (each for each in self._by_sample if each in live):
            kept = nest_of(tokens.producers[result], self._tensors).kept
            why = "is needed whole; if nobody reads the padded rows of the results, say so with skip_padding"
            self._add_exit(result, Nest(kept, (), load(result, place_in(kept))), why)
        self._variables: dict[Buffer, relax.Var] = {}
        self._twins: dict[tuple[Buffer, bool], Buffer] = {}

    @property
    def saves_products(self) -> bool:
        twins = (self._tokens.producers.get(each) for each in self._by_sample)
        has_products = any(factors(fold.operand) for each in twins if each for fold in each.primitive.folds)
        return has_products and bool(self._masks.scores or self._gated)

    def rewritten(self) -> Rewritten:
        proof = Proof(self._tokens, self._masks, self._mask_factors())
        for buffer in self._gated:
            proof.require_finite(buffer)
        proof.require_weightless(self._by_sample)
        bounds = proof.score_bounds()
        self._packing = self._packing_of(
            self._masks.kept(self._wanted, bounds, proof.assumed, proof.needs_rows)
        )
        self._float_copies()
        producers = self._tokens.producers
        operations = [
            *self._masks.operations,
            *(self._twin(x) for x in self._by_sample if x not in producers),
        ]
        for result, operation in producers.items():
            operations += [self._twin(result)] if result in self._by_sample else []
            if result in self._exits:
                operations.append(self._exit(operation))
            elif result not in self._by_sample:
                operations.append(operation)
        local = {buffer for (_, by_sample), buffer in self._twins.items() if by_sample}
        return Rewritten(operations, self._packing, local)

    def _mask_factors(self) -> list[Buffer]:
        """The masks that multiply rows on their way, and so must be of moderate size."""
        operations = (x for result, x in self._tokens.producers.items() if result in self._by_sample)
        values = (each.primitive.value for each in operations if each.result not in self._opened)
        reads = (each for value in values for each in factors(value) or () if isinstance(each, Load))
        return list(dict.fromkeys(each.buffer for each in reads if each.buffer in self._tokens.masks))

    def _find_twins(self) -> None:
        tokens, by_sample = self._tokens, self._by_sample
        weighted = {each.tensor for each in self._masks.scores.values()}
        for result, operation in tokens.producers.items():
            if not (sources := [each for each in operation.inputs if each in by_sample]):
                continue
            rows, folds = tokens.rows[result], operation.primitive.folds
            is_weighted = not weighted.isdisjoint(sources)
            sums_rightly = not rows.folded_tokens or (is_weighted and len(rows.folded_tokens) == 1)
            if (
                not rows.is_aligned
                or not sums_rightly
                or (folds and not rows.tokens)
                or len(rows.kept_tokens) > 2
            ):
                self._add_exit(result, rows.nest, "combines padded tokens with real ones")
                continue
            weighted.update([result] * (is_weighted and not folds))
            is_rowwise = (
                len(rows.tokens) == 1 and not rows.folded_tokens and all(map(tokens.token_count, sources))
            )
            goes_on = not folds and all(by_sample[each] for each in sources)
            of_its_sample = any(each in tokens.content and each not in by_sample for each in operation.inputs)
            by_sample[result] = not is_rowwise or goes_on or of_its_sample

    def _add_exit(self, result: Buffer, nest: Nest, why: str) -> None:
        """The mask that a reader relies on may lie a few cheap operations before it."""
        for _ in range(MOST_INLINED):
            places = {
                x: self._tokens.place_of(x, nest.axes) for x in nest.loads if x.buffer in self._by_sample
            }
            gates = {x: gate_of(nest.value, x, self._tokens) for x, place in places.items() if place.tokens}
            if not (greedy := [x for x, gate in gates.items() if not self._takes_little(places[x], gate)]):
                self._exits[result] = nest
                self._wanted += (self._masks.read_at(places[x], gate) for x, gate in gates.items())
                self._gated.update(
                    x.buffer for x, gate in gates.items() if self._masks.depends_on_a_mask(gate)
                )
                return
            producers = {x: self._tokens.producers.get(x.buffer) for x in greedy}
            if not all(each and not each.primitive.folds for each in producers.values()):
                break
            opened = {x: inlined(x, each) for x, each in producers.items() if each}
            nest = replace(nest, value=substitute([nest.value], opened)[0])
            self._opened.update(each.buffer for each in opened)
        raise CannotSkip(f"{self._tokens.describe(result)} {why}")

    def _takes_little(self, place: Place, gate: Scalar) -> bool:
        if len(place.tokens) > 1 or not all(map(self._tokens.is_control, (place.sample, *place.tokens))):
            return False
        own = (axis for axis in axes_in(place.tokens[0]) if axis not in place.sample.varies_with)
        count = product(axis.extent for axis in own).value
        is_few = count is not None and 2 * count <= self._tokens.length.hint
        return is_few or self._masks.depends_on_a_mask(gate)

    def _float_copies(self) -> None:
        """A view that only attention reads goes with it, and so is never stored."""
        is_shared = {x.buffer for nest in self._exits.values() for x in nest.loads}
        for result, operation in reversed(self._tokens.producers.items()):
            if result in self._by_sample:
                self._by_sample[result] |= is_copy(operation.primitive) and result not in is_shared
                is_shared.update(() if self._by_sample[result] else operation.inputs)

    def _packing_of(self, kept: Load) -> RowPacking:
        samples, length = self._tokens.samples, self._tokens.length
        sizes = {"starts": samples + 1} | dict.fromkeys(("owners", "places", "slots"), samples * length)
        tables = (self._tensors.buffer(new_tensor(f"padding/{x}", "int64", [n])) for x, n in sizes.items())
        typical = {
            "real_rows": (samples * length).hint,
            "real_tokens": min(length.hint, TYPICAL_TOKENS),
            "sample": 1,
        }
        counted = (Counted(tirx.Var(name, "int64"), hint) for name, hint in typical.items())
        return RowPacking(samples, length, kept.buffer, *tables, *counted)  # type: ignore[arg-type]

    def _twin_of(self, buffer: Buffer, by_sample: bool) -> Buffer:
        """As `[rows, width]`, or as one sample's `[tokens, width]`. Pairs of tokens keep their places."""
        if (buffer, by_sample) not in self._twins:
            tokens, packing = self._tokens, self._packing
            count, width = tokens.token_count(buffer), tokens.width(buffer)
            if buffer not in self._variables:
                room = product([tokens.samples, *[tokens.length] * count, width])
                self._variables[buffer] = new_tensor(self._tensors.tensor(buffer).name, buffer.dtype, [room])
            if not by_sample:
                shape = [packing.rows.index if count else tokens.samples, width]
            elif count < 2:
                shape = [*[packing.count.index] * count, width]
            else:
                digits = (each for each in tokens.layouts[buffer] if each[1] is not Role.SAMPLE)
                shape = [packing.count.index if role is Role.TOKEN else extent for extent, role in digits]
            self._twins[buffer, by_sample] = self._tensors.part_of(self._variables[buffer], shape)
        return self._twins[buffer, by_sample]

    def _twin(self, result: Buffer) -> Operation:
        rows, by_sample, packing = self._tokens.rows[result], self._by_sample[result], self._packing
        extent = (packing.count if by_sample else packing.rows).index
        new = {axis: Axis(f"{axis.name}_real", extent) for axis in rows.tokens}

        def in_twin(term: Term) -> Term:
            if not isinstance(term, Load) or term.buffer not in self._by_sample or term.buffer is result:
                return term
            place, twin = self._tokens.place_of(term, rows.nest.axes), self._twin_of(term.buffer, by_sample)
            roles = (role for _, role in self._tokens.layouts[term.buffer])
            digits = [at for at, role in zip(place.digits, roles, strict=True) if role is not Role.SAMPLE]
            point = digits if len(place.tokens) > 1 else [*place.tokens, place.within]
            point = [new[at.children[0]].index if at in place.tokens else at for at in point]  # type: ignore[index]
            return load(twin, flatten(point, self._tensors.shape_of(twin)), term.guard)

        axes = [axis for axis in (rows.sample, *rows.tokens) if axis]
        value = self._masks.with_control_inlined(rewrite([rows.nest.value], in_twin)[0], axes)
        (value,) = substitute([value], self._original_places(rows, new, by_sample))
        kept = rows.nest.kept if len(rows.kept_tokens) > 1 else (*rows.kept_tokens, *rows.others)
        kept, reduced = (
            tuple(new.get(axis, axis) for axis in each if axis is not rows.sample)
            for each in (kept, rows.nest.reduced)
        )
        producer = self._tokens.producers.get(result)
        operator = producer.operator if producer else "pack"
        return operation_of(
            Nest(kept, reduced, value), self._twin_of(result, by_sample), operator, self._tensors
        )

    def _original_places(self, rows: Rows, new: dict[Axis, Axis], by_sample: bool) -> dict[Any, Index]:
        """Masks and position embeddings are read where a token stood before it was packed."""
        packing = self._packing

        def looked_up(table: Buffer, row: Axis, limit: Index) -> Index:
            if (table, by_sample) not in self._twins:
                self._twins[table, by_sample] = self._tensors.part_of(
                    self._tensors.tensor(table), [row.extent]
                )
            return coordinate(load(self._twins[table, by_sample], row.index), limit, FALSE)

        places: dict[Any, Index] = {
            a: looked_up(packing.places, row, packing.length) for a, row in new.items()
        }
        if rows.sample and by_sample:
            places[rows.sample] = packing.sample.index
        elif rows.sample:
            (row,) = new.values()
            places[rows.sample] = looked_up(packing.owners, row, packing.samples)
        return places

    def _exit(self, operation: Operation) -> Operation:
        nest, packing = self._exits[operation.result], self._packing

        def unpacked(term: Term) -> Term:
            if not isinstance(term, Load) or term.buffer not in self._by_sample:
                return term
            place, twin = self._tokens.place_of(term, nest.axes), self._twin_of(term.buffer, False)
            width = self._tokens.width(term.buffer)
            if not place.tokens:
                return load(twin, place.sample * width + place.within, term.guard)
            slot = load(packing.slots, place.sample * packing.length + place.tokens[0], term.guard)
            row, is_kept = coordinate(slot, packing.rows.index, FALSE), term.guard & (slot >= 0)
            return select(is_kept, load(twin, row * width + place.within, is_kept), constant(0, term.dtype))

        axes = [axis for axis in nest.axes if axis.extent is packing.length]
        value = self._masks.with_control_inlined(rewrite([nest.value], unpacked)[0], axes)
        return operation_of(replace(nest, value=value), operation.result, operation.operator, self._tensors)
