"""Group the operations of one sub-graph into micro-graphs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from relay_passes.backend import Backend
from relay_passes.classify import FOLDING, Kind, factors, is_copy, kind_of, relation
from relay_passes.decoding import BYTES, decoded_activations, decoded_weights, widenings_of_stored_bytes
from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ONE, ZERO, Index, Least, Quotient, Size, product
from relay_passes.expr.scalar import TRUE, Apply, Buffer, Load, Lookup, Weight, bytes_of, work
from relay_passes.expr.term import Term, expand, find, substitute
from relay_passes.operations import Operation
from relay_passes.ordering import reorder_for_merge
from relay_passes.placement import Placement, place
from relay_passes.primitive import Primitive
from relay_passes.refusal import Refusal
from relay_passes.rules import Rule, merged_kind, rule_for

# A contraction's prologue runs when an operand is packed, which happens about this often.
PACKINGS = {Kind.MATMUL: 4, Kind.CONV: 16}
STENCIL_TAPS = 4
DEEP = 32  # products for each result
GATHER_WORK = 8


@dataclass(frozen=True)
class MicroGraph:
    """Primitives that share one iteration space, and so become one MDH."""

    kind: Kind
    operations: Sequence[Operation]
    outputs: Sequence[Buffer]
    rules: Sequence[str]
    refusals: Mapping[Buffer, Refusal]
    """For each input that another micro-graph computes, why the two are apart."""
    shared: Collection[Buffer] = ()
    """The results that several operations read, here or elsewhere."""


@dataclass(eq=False)
class Group:
    """A micro-graph that is still growing."""

    rank: int
    kind: Kind
    operations: list[Operation]
    """In topological order. A cheap operation may be in several groups."""
    rules: dict[str, None] = field(default_factory=dict)
    refusals: dict[Buffer, Refusal] = field(default_factory=dict)
    """For each input that another group computes, why the two are apart."""

    @property
    def inputs(self) -> list[Buffer]:
        return _inputs(self.operations)


class Partition:
    """Starts with one group per operation; `aggregate` merges them as far as the rules allow."""

    def __init__(self, operations: Sequence[Operation], live: Collection[Buffer], backend: Backend) -> None:
        self._operations = operations
        self._live = live
        self._backend = backend
        self._order = {operation: number for number, operation in enumerate(operations)}
        self._owner: dict[Buffer, Group] = {}
        self._readers: dict[Buffer, dict[Group, None]] = defaultdict(dict)
        self._users: dict[Buffer, int] = defaultdict(int)
        self._decoded, self._widened = decoded_weights(operations), decoded_activations(operations)
        for rank, operation in enumerate(operations):
            self._owner[operation.result] = Group(rank, self._kind_of(operation), [operation])
            for buffer in operation.inputs:
                self._readers[buffer][self._owner[operation.result]] = None
                self._users[buffer] += 1

    def _kind_of(self, operation: Operation) -> Kind:
        """One row times a narrow weight reuses nothing, but is packed and multiplied like any matmul."""
        primitive, kind = operation.primitive, kind_of(operation.primitive)
        operands = factors(primitive.folds[0].operand) if kind is Kind.REDUCTION else None
        weights = [each for each in operands or () if isinstance(each, Load) and each.buffer in self._decoded]
        is_row = len(weights) == 1 and any(
            primitive.position not in each.varies_with for each in operands or ()
        )
        return Kind.MATMUL if is_row and primitive.folds[0].op == "add" else kind

    @property
    def groups(self) -> list[Group]:
        return _by_rank(self._owner.values())

    def outputs(self, group: Group) -> list[Buffer]:
        return self._outputs(group.operations, [group])

    def micro_graphs(self) -> list[MicroGraph]:
        def finished(group: Group) -> MicroGraph:
            shared = {each.result for each in group.operations if self._users[each.result] > 1}
            return MicroGraph(
                group.kind, group.operations, self.outputs(group), list(group.rules), group.refusals, shared
            )

        return [each for each in map(finished, self.groups) if each.outputs]

    def aggregate(self) -> None:
        """Epilogues first, where work is done once; then prologues; then all that is left."""
        # As an epilogue, such a step would have floats stored beside the bytes.
        later = widenings_of_stored_bytes(self._operations)
        for operation in self._operations:
            if operation.result not in later:
                self._join_as_epilogue(operation)
        for operation in reversed(self._operations):
            self._join_readers(operation)
        while sum([self._join_producers(group) for group in self.groups]):
            pass

    def _join_as_epilogue(self, operation: Operation) -> None:
        group = self._owner[operation.result]
        if is_copy(operation.primitive) and not self._is_free_to_store(operation):
            return
        for producer in reversed(self._producers(group)):
            if producer.kind in FOLDING and self._merge(producer, group) is None:
                return

    def _is_free_to_store(self, copy: Operation) -> bool:
        """An output view is free if it keeps rows contiguous and replaces the plain store."""
        primitive = copy.primitive
        if not primitive.loads or any(self._users[b] > 1 or b in self._live for b in copy.inputs):
            return False
        return not _moves_contiguous_axis(primitive)

    def _join_readers(self, operation: Operation) -> None:
        group = self._owner[operation.result]
        if len(group.operations) > 1 or group.kind in FOLDING:
            return
        if operation.result in self._live and self._replaces_its_source(operation):
            return
        readers = _by_rank(self._readers[operation.result])
        shared = len(readers) > 1 or operation.result in self._live
        narrow = operation.result in self._decoded or operation.result in self._widened
        free = is_copy(operation.primitive) or (shared and narrow)
        if free or (shared and self._is_cheaper_to_repeat(operation)):
            for reader in readers:
                self._repeat_in(reader, group)
            if not self.outputs(group):
                self._replace(group, [])
                del self._owner[operation.result]
        elif readers:
            self._merge(group, readers[0])

    def _replaces_its_source(self, operation: Operation) -> bool:
        """If the readers of such a copy repeated it, its source would have to be stored as well."""
        computed = all(buffer in self._owner for buffer in operation.inputs)
        return is_copy(operation.primitive) and computed and self._is_free_to_store(operation)

    def _is_cheaper_to_repeat(self, operation: Operation) -> bool:
        """`x - mean` is, when `x` is in memory anyway."""
        value = operation.primitive.value
        if not isinstance(value, Apply) or value.op not in ("add", "sub") or operation.primitive.work > 1:
            return False
        large = [buffer for buffer in operation.inputs if buffer.size is operation.result.size]
        stored = all(buffer not in self._owner or self._users[buffer] > 1 for buffer in large)
        return len(large) == 1 and stored and operation.result not in self._live

    def _join_producers(self, group: Group) -> bool:
        group.refusals.clear()
        for producer in reversed(self._producers(group)):
            refusal = self._merge(producer, group)
            if refusal is None:
                return True
            group.refusals |= {b: refusal for b in group.inputs if self._owner.get(b) is producer}
        return False

    def _repeat_in(self, reader: Group, producer: Group) -> None:
        operations = self._union(producer, reader)
        rule = self._check(producer, reader, operations, self._outputs(operations, [reader]))
        if isinstance(rule, Rule):
            reader.kind = merged_kind(producer.kind, reader.kind)
            reader.rules[rule.name] = None
            self._replace(reader, operations)

    def _merge(self, producer: Group, consumer: Group) -> Refusal | None:
        operations = self._union(producer, consumer)
        rule = self._check(producer, consumer, operations, self._outputs(operations, [producer, consumer]))
        if isinstance(rule, Refusal):
            return rule
        between = reorder_for_merge(producer, consumer, self._producers, self._consumers)
        if between is not None:
            return Refusal("cycle", f"{between.operations[-1].name} must run between the two")
        for operation in producer.operations:
            if self._owner.get(operation.result) is producer:
                self._owner[operation.result] = consumer
        consumer.kind = merged_kind(producer.kind, consumer.kind)
        consumer.rules = producer.rules | consumer.rules | {rule.name: None}
        self._replace(producer, [])
        self._replace(consumer, operations)
        return None

    def _check(
        self, producer: Group, consumer: Group, operations: list[Operation], outputs: list[Buffer]
    ) -> Rule | Refusal:
        rule = rule_for(producer.kind, _edge_kind(producer, consumer))
        if isinstance(rule, Refusal):
            return rule
        if _transposes_a_stencil(producer, consumer):
            return Refusal("recompute", "the image would be transposed again for every tap of a window")
        if consumer.kind in PACKINGS and producer.kind not in FOLDING and self._quantizes(producer):
            return Refusal("recompute", "its bytes are cheaper to read than the floats that they come from")
        if len(operations) > self._backend.max_operators:
            return Refusal("size", f"a micro-graph holds at most {self._backend.max_operators} operators")
        if len(_inputs(operations)) + len(outputs) > self._backend.max_tensors:
            return Refusal(
                "size", f"a micro-graph reads and writes at most {self._backend.max_tensors} tensors"
            )
        placement = place(operations, outputs)
        if isinstance(placement, Refusal):
            return placement
        if consumer.kind not in PACKINGS and _shears(producer.operations[-1], placement):
            return Refusal("recompute", "each element would divide by an open length to find its place")
        kind = merged_kind(producer.kind, consumer.kind)
        if kind is Kind.REDUCTION and _sweeps_a_transpose(operations, placement):
            return Refusal(
                "shared", "a transpose that is needed elsewhere would be stored element by element"
            )
        is_long = _typical(product(axis.extent for axis in placement.reduced)) > DEEP
        if kind is Kind.REDUCTION and is_long and any(each.primitive.consulted for each in operations):
            return Refusal("recompute", "inside a long sum, Winograd's results could not share their loads")
        repeated = [each for each in operations if kind not in PACKINGS or each.result not in self._decoded]
        extra, saved = _recomputation(repeated, placement, kind)
        if extra and not self._backend.recompute_pays(extra, saved):
            return Refusal("recompute", f"it would take {extra:,} more instructions to save {saved:,} bytes")
        return rule

    def _quantizes(self, group: Group) -> bool:
        made = (each for each in group.operations if each.result not in self._decoded)
        narrow = (each for each in made if each.result.dtype in BYTES)
        return any(
            b.size is each.result.size and bytes_of(b.dtype) > 1 for each in narrow for b in each.inputs
        )

    def _union(self, first: Group, second: Group) -> list[Operation]:
        return sorted({*first.operations, *second.operations}, key=self._order.__getitem__)

    def _outputs(self, operations: Sequence[Operation], groups: Collection[Group]) -> list[Buffer]:
        owned = (o.result for o in operations if self._owner.get(o.result) in groups)
        return [b for b in owned if b in self._live or any(r not in groups for r in self._readers[b])]

    def _replace(self, group: Group, operations: list[Operation]) -> None:
        for buffer in group.inputs:
            del self._readers[buffer][group]
        group.operations = operations
        for buffer in group.inputs:
            self._readers[buffer][group] = None

    def _producers(self, group: Group) -> list[Group]:
        return _by_rank(self._owner[buffer] for buffer in group.inputs if buffer in self._owner)

    def _consumers(self, group: Group) -> list[Group]:
        return [reader for buffer in self.outputs(group) for reader in self._readers[buffer]]


def _by_rank(groups: Iterable[Group]) -> list[Group]:
    return sorted(set(groups), key=lambda group: group.rank)


def _inputs(operations: Sequence[Operation]) -> list[Buffer]:
    made = {operation.result for operation in operations}
    return list(dict.fromkeys(b for operation in operations for b in operation.inputs if b not in made))


def _edge_kind(producer: Group, consumer: Group) -> Kind:
    """The least favourable way in which the consumer reads this producer."""
    made = {operation.result for operation in producer.operations}
    kinds = set()
    for operation in consumer.operations:
        reads: list[Load] = [load for load in operation.primitive.loads if load.buffer in made]
        if reads and operation.primitive.folds:
            return consumer.kind
        kinds |= {relation(load, operation.primitive.position) for load in reads}
    if consumer.kind in FOLDING and producer.kind in FOLDING:
        return consumer.kind
    worst_first = (Kind.VIEW, Kind.BROADCAST, Kind.TRANSPOSE)
    return next((kind for kind in worst_first if kind in kinds), Kind.ELEMENTWISE)


def _transposes_a_stencil(producer: Group, consumer: Group) -> bool:
    """Whether one group only changes the contiguous axis of what the other reads or writes in windows."""
    for mover, other in ((producer, consumer), (consumer, producer)):
        if mover.kind is Kind.TRANSPOSE and _moves_contiguous_axis(_composed(mover.operations)):
            repeats = (Counter(load.buffer for load in o.primitive.loads) for o in other.operations)
            has_taps = any(max(each.values(), default=0) >= STENCIL_TAPS for each in repeats)
            if other.kind is Kind.CONV or has_taps or (other.kind is Kind.REDUCTION and _rereads(other)):
                return True
    return False


def _shears(padded: Operation, placement: Placement) -> bool:
    """Whether padded rows of an open length are read as rows of another, as for relative positions."""
    guards = [read.guard for read in padded.primitive.loads if read.guard is not TRUE]
    if padded.primitive.folds or not guards or padded.result.size.value is not None:
        return False
    for site in placement.sites[padded.result]:
        axes = [placement.position, *placement.reduced * site.in_fold]
        parts, tests = split_axes(axes, substitute(guards, {padded.primitive.position: site.offset}))
        last = set(parts[axes[-1]][-1:])
        if any(q.denominator.value is None and last & q.varies_with for q in find(tests, Quotient)):
            return True
    return False


def _rereads(group: Group) -> bool:
    """Whether its fold reads even its largest input several times over, as overlapping windows do."""
    fold = next(each.primitive for each in group.operations if each.primitive.folds)
    points = _typical(fold.position.extent * product(axis.extent for axis in fold.reduced))
    sizes = (_typical(read.buffer.size) for read in find(fold.folds, Load))
    return _typical(fold.position.extent) <= 2 * max(sizes, default=0) <= points


def _sweeps_a_transpose(operations: Sequence[Operation], placement: Placement) -> bool:
    """Whether a fold stores what it sums on the way, in another order than it reads that."""
    plain = [each for each in operations if not each.primitive.folds]
    swept = (
        n for n, each in enumerate(plain) if (site := placement.stores.get(each.result)) and site.in_fold
    )
    stored = (_composed(plain[: n + 1]) for n in swept)
    return any(kind_of(each) is Kind.TRANSPOSE and _moves_contiguous_axis(each) for each in stored)


def _composed(operations: Sequence[Operation]) -> Primitive:
    """The last of some operations without folds, in terms of their inputs. Transposes may cancel in it."""
    primitives, last = {each.result: each.primitive for each in operations}, operations[-1].primitive

    def producer(term: Term) -> Term | None:
        is_inner = isinstance(term, Load) and term.buffer in primitives
        return primitives[term.buffer].at(term.offset) if is_inner else None  # type: ignore[attr-defined]

    return replace(last, value=expand([last.value], producer)[0])


def _moves_contiguous_axis(primitive: Primitive) -> bool:
    for load in primitive.loads:
        parts, (offset,) = split_axes([primitive.position], [load.offset])
        if any(offset.stride(axis) not in (ZERO, ONE) for axis in parts[primitive.position][-1:]):
            return True
    return False


def _recomputation(operations: Sequence[Operation], placement: Placement, kind: Kind) -> tuple[int, int]:
    """Instructions beyond computing each element once, and the traffic that they save."""
    kept = _typical(placement.position.extent)
    folded = kept * _typical(product(axis.extent for axis in placement.reduced))
    extra = saved = 0
    for operation in operations:
        size = _typical(operation.result.size)
        in_fold = size * PACKINGS[kind] if kind in PACKINGS else folded
        count = sum(in_fold if site.in_fold else kept for site in placement.sites[operation.result])
        in_epilogue = not any(site.in_fold for site in placement.sites[operation.result])
        if kind in PACKINGS and in_epilogue and folded >= DEEP * kept and _scales_a_weight(operation):
            continue
        if count > size and (each := operation.primitive.work + _gathering(operation.primitive, kind)):
            extra += (count - size) * (each - _tests_of_position(operation, kind))
            saved = max(saved, 2 * size * bytes_of(operation.result.dtype))
    return extra, saved


def _gathering(primitive: Primitive, kind: Kind) -> int:
    """The work of reads whose neighbours lie elsewhere, as when an image is resized along its rows.

    A convolution cannot read a mirrored border in place either, and would copy it again for each tap.
    """
    if kind is Kind.CONV and any(each.varies_with for each in find(primitive.loads, Least)):
        return GATHER_WORK
    kinds: list[type[Term]] = [Lookup, *[Least] * (kind is Kind.REDUCTION)]
    if not any(find([primitive.value], each) for each in kinds):
        return 0
    parts, offsets = split_axes([primitive.position], [read.offset for read in primitive.loads])
    last = set(parts[primitive.position][-1:])
    jumps = ([jump for each in kinds for jump in find([at], each)] for at in offsets)
    return GATHER_WORK * sum(any(last & jump.varies_with for jump in own) for own in jumps)


def _tests_of_position(operation: Operation, kind: Kind) -> int:
    """A window asks once for all its channels whether a tap lies in the padding."""
    return work([read.guard for read in operation.primitive.loads]) if kind is Kind.REDUCTION else 0


@lru_cache(maxsize=1024)
def _typical(size: Index) -> int:
    """Its value if all open dimensions are equally long. The partition must not depend on the sizes seen."""
    return substitute([size], {each: Size(each.variable).index for each in find([size], Size)})[0].hint


def _scales_a_weight(operation: Operation) -> bool:
    """One instruction, as for a quantized product's two scales, is lost beside a deep sum."""
    return operation.primitive.work == 1 and any(isinstance(buffer, Weight) for buffer in operation.inputs)
