"""Follow the axes of the samples and of their tokens through a graph, by each operation's indices."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relay_passes.expr.index import ONE, ZERO, Axis, Index, flatten, product
from relay_passes.expr.scalar import Buffer, Load, Lookup, Weight, is_float, load
from relay_passes.expr.term import Term, find
from relay_passes.needed.nests import Nest, coordinates, nest_of, place_in, plain_axis
from relay_passes.operations import Operation, Tensors, plain_name

FEWEST_TOKENS = 4


class Role(enum.Enum):
    SAMPLE, TOKEN, OTHER = range(3)


Layout = tuple[tuple[Index, Role], ...]
"""A tensor's offset as digits, outermost first: the extent of each, and what it counts."""


@dataclass(frozen=True)
class Place:
    """Where a read lies in a tensor of rows."""

    sample: Index
    tokens: tuple[Index, ...]
    within: Index
    """The offset in its row."""
    digits: tuple[Index, ...]
    """All the coordinates, in the order of the layout."""


@dataclass(frozen=True)
class Rows:
    """An operation on rows: its nest, and which of the axes count samples and tokens."""

    nest: Nest
    sample: Axis | None
    tokens: tuple[Axis, ...]
    is_aligned: bool
    """Whether each tensor of rows is read at just these axes, so that no row sees a neighbour."""

    @property
    def kept_tokens(self) -> list[Axis]:
        return [axis for axis in self.nest.kept if axis in self.tokens]

    @property
    def others(self) -> list[Axis]:
        """The axes of one row of the result."""
        return [axis for axis in self.nest.kept if axis is not self.sample and axis not in self.tokens]

    @property
    def folded_tokens(self) -> list[Axis]:
        return [axis for axis in self.nest.reduced if axis in self.tokens]

    @property
    def layout(self) -> Layout:
        roles = {self.sample: Role.SAMPLE} | dict.fromkeys(self.tokens, Role.TOKEN)
        digits = list[tuple[Index, Role]]()
        for role, run in itertools.groupby(self.nest.kept, lambda axis: roles.get(axis, Role.OTHER)):
            extents = [axis.extent for axis in run]
            digits += ((each, role) for each in ([product(extents)] if role is Role.OTHER else extents))
        return tuple(digits)


class Tokens:
    """The rows start where a table is gathered into `[samples, tokens, width]`, or with such an input.

    What is computed from them is *content*. All else is *control*: masks, positions and weights.
    """

    def __init__(self, operations: Sequence[Operation], tensors: Tensors, is_batch_first: bool) -> None:
        self.tensors, self.producers = tensors, {each.result: each for each in operations}
        read = dict.fromkeys(buffer for each in operations for buffer in each.inputs)
        self.given = [each for each in read if each not in self.producers and type(each) is not Weight]
        self.starts = _starts(operations, self.given, tensors)
        first = tensors.shape_of(self.starts[0]) if self.starts else (ONE, ONE)
        self.samples, self.length = first[:2] if is_batch_first else first[1::-1]
        if self.length.hint < FEWEST_TOKENS and self.length.value is not None:
            self.starts = []
        self.starts = [each for each in self.starts if tensors.shape_of(each)[:2] == first[:2]]
        self.layouts: dict[Buffer, Layout] = {}
        self.rows: dict[Buffer, Rows] = {}
        self.content = set(self.starts)
        self.masks = {each for each in self.given if each not in self.content and self._may_mask(each)}
        """The control that differs among calls, and so may say which tokens are padding."""
        self.starts = self.starts if self.masks else []
        for buffer in self.starts:
            self._start(buffer, is_batch_first)
        for operation in (
            (each for each in operations if each.result not in self.content) if self.starts else ()
        ):
            if not self.content.isdisjoint(operation.inputs):
                self.content.add(operation.result)
                self._follow(operation)
            elif not self.masks.isdisjoint(operation.inputs):
                self.masks.add(operation.result)

    def describe(self, buffer: Buffer) -> str:
        name, producer = self.tensors.tensor(buffer).name, self.producers.get(buffer)
        return f"{plain_name(producer.operator)} {name!r}" if producer else repr(str(name))

    def is_control(self, term: Term) -> bool:
        return self.content.isdisjoint(term.varies_with)

    def place_of(self, read: Load, axes: Sequence[Axis]) -> Place:
        layout = self.layouts[read.buffer]
        digits = coordinates(read, [extent for extent, _ in layout], axes)
        samples, tokens, others = (
            [(at, extent) for at, (extent, role) in zip(digits, layout, strict=True) if role is wanted]
            for wanted in Role
        )
        within = flatten([at for at, _ in others], [extent for _, extent in others])
        return Place(samples[0][0] if samples else ZERO, tuple(at for at, _ in tokens), within, tuple(digits))

    def width(self, buffer: Buffer) -> Index:
        """The elements of one row."""
        return product(extent for extent, role in self.layouts[buffer] if role is Role.OTHER)

    def token_count(self, buffer: Buffer) -> int:
        return sum(role is Role.TOKEN for _, role in self.layouts.get(buffer, ()))

    def _may_mask(self, given: Buffer) -> bool:
        """Any other input is taken for a weight."""
        shape = self.tensors.shape_of(given)
        return not is_float(given.dtype) or (
            self.length in shape and (len(shape) > 2 or self.samples in shape)
        )

    def _start(self, buffer: Buffer, is_batch_first: bool) -> None:
        axes = [Axis(f"d{n}", extent) for n, extent in enumerate(self.tensors.shape_of(buffer))]
        sample, token = axes[:2] if is_batch_first else axes[1::-1]
        kept = tuple(axis for axis in axes if axis.extent is not ONE)
        if buffer in self.producers:
            nest = nest_of(self.producers[buffer], self.tensors)
        else:
            nest = Nest(kept, (), load(buffer, place_in(kept)))
        self.rows[buffer] = Rows(nest, sample if sample in kept else None, (token,), True)
        self.layouts[buffer] = self.rows[buffer].layout

    def _follow(self, operation: Operation) -> None:
        if self.layouts.keys().isdisjoint(operation.inputs):
            return
        nest = nest_of(operation, self.tensors)
        nest = nest.split_for([at for each in self._places(nest) for at in (each.sample, *each.tokens)])
        places = list(self._places(nest))
        aligned = [each for each in places if self._is_aligned(each, nest)]
        aligned = [each for each in aligned if each.sample is aligned[0].sample]
        tokens = tuple(axis for axis in nest.axes if any(axis.index in each.tokens for each in aligned))
        sample = plain_axis(aligned[0].sample) if aligned else None
        rows = self.rows[operation.result] = Rows(nest, sample, tokens, 0 < len(aligned) == len(places))
        if aligned:
            self.layouts[operation.result] = rows.layout

    def _places(self, nest: Nest) -> Iterator[Place]:
        return (self.place_of(each, nest.axes) for each in nest.loads if each.buffer in self.layouts)

    def _is_aligned(self, place: Place, nest: Nest) -> bool:
        sample, tokens = plain_axis(place.sample), list(map(plain_axis, place.tokens))
        is_own = self.samples is ONE or (sample and sample in nest.kept and sample.extent is self.samples)
        are_whole = all(axis and axis.extent is self.length and axis is not sample for axis in tokens)
        return bool(is_own) and are_whole and len(set(tokens)) == len(tokens)


def _starts(operations: Sequence[Operation], given: Sequence[Buffer], tensors: Tensors) -> list[Buffer]:
    def is_wide(buffer: Buffer) -> bool:
        shape = tensors.shape_of(buffer)
        return len(shape) == 3 and (shape[2].value or 0) > 1 and buffer.size.value != 0

    def gathers_rows(operation: Operation) -> bool:
        gathers = [each for each in operation.primitive.loads if find([each.offset], Lookup)]
        tables = (len(tensors.shape_of(each.buffer)) == 2 and each.buffer in fixed for each in gathers)
        return any(tables) and is_wide(operation.result) and not varying.isdisjoint(operation.inputs)

    fixed = set[Buffer](b for each in operations for b in each.inputs if isinstance(b, Weight))
    varying = set[Buffer]()
    for buffer in given:
        (fixed if is_float(buffer.dtype) and len(tensors.shape_of(buffer)) < 3 else varying).add(buffer)
    gathered = list[Buffer]()
    for operation in operations:
        if gathers_rows(operation):
            gathered.append(operation.result)
        elif not varying.isdisjoint(operation.inputs):
            varying.add(operation.result)
        elif not operation.primitive.folds:
            fixed.add(operation.result)
    inputs = [each for each in given if is_float(each.dtype) and is_wide(each)]
    # A square one may be a mask of each query's keys.
    oblong = [each for each in inputs if tensors.shape_of(each)[1] is not tensors.shape_of(each)[2]]
    return [*gathered, *oblong] or inputs[:1]
