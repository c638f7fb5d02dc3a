"""Operations as loop nests over named axes, which is how the rules of this package read and write them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tvm import relax

from relay_passes.expr.axes import split_axes
from relay_passes.expr.guards import narrowed
from relay_passes.expr.index import ONE, ZERO, Axis, Index, flatten, product, unflatten
from relay_passes.expr.parse import size_expression
from relay_passes.expr.scalar import Buffer, Fold, Load, Lookup, Scalar, cast, guarded
from relay_passes.expr.term import Term, find, substitute
from relay_passes.operations import Operation, Tensors
from relay_passes.primitive import Primitive


@dataclass(frozen=True)
class Nest:
    """`result[kept] = value`, where `value` may fold over the `reduced` axes."""

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    value: Scalar

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.kept + self.reduced

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(axis.extent for axis in self.kept)

    @property
    def loads(self) -> list[Load]:
        return find([self.value], Load)

    def split_for(self, indices: Sequence[Index]) -> Nest:
        """The same nest, with its axes split until as few divisions as can be are left in `indices`."""
        parts, _ = split_axes(self.axes, indices)
        (value,) = substitute([self.value], {axis: place_in(own) for axis, own in parts.items()})
        kept, reduced = (tuple(p for axis in axes for p in parts[axis]) for axes in (self.kept, self.reduced))
        return Nest(kept, reduced or self.reduced, value)


def place_in(axes: Sequence[Axis]) -> Index:
    """The row-major offset of a point of these axes."""
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def nest_of(operation: Operation, tensors: Tensors) -> Nest:
    """With one axis for each dimension of the result that is longer than 1."""
    shape = tensors.shape_of(operation.result)
    kept = tuple(Axis(f"d{n}", extent) for n, extent in enumerate(shape) if extent is not ONE)
    return Nest(kept, operation.primitive.reduced, operation.primitive.at(place_in(kept)))


def plain_axis(index: Index) -> Axis | None:
    """The axis that an index is, if it is just one."""
    return next((atom for atom in index.children if isinstance(atom, Axis) and atom.index is index), None)


def axes_in(term: Term) -> list[Axis]:
    return find([term], Axis)


def coordinates(read: Load, shape: Sequence[Index], axes: Sequence[Axis]) -> list[Index]:
    """Where a read lies along each dimension of its tensor. That holds wherever its guard does."""
    return list(_coordinates(read.offset, read.guard, tuple(shape), tuple(axes)))


@lru_cache(maxsize=4096)
def _coordinates(
    offset: Index, guard: Scalar, shape: tuple[Index, ...], axes: tuple[Axis, ...]
) -> tuple[Index, ...]:
    narrow, back = narrowed(axes, guard)
    # A gathered position stays as it is, or its reads would lose the guards that seem to be true meanwhile.
    for n, each in enumerate(find([offset], Lookup) if narrow else ()):
        stand_in = Axis(f"gathered{n}", each.limit)
        narrow[each], back[stand_in] = stand_in.index, each.index
    found = substitute(unflatten(substitute([offset], narrow)[0], shape), back)
    return tuple(ZERO if extent is ONE else at for at, extent in zip(found, shape, strict=True))


def inlined(read: Load, producer: Operation) -> Scalar:
    """What a read gives, as an expression of what its producer reads."""
    return cast(guarded(producer.primitive.at(read.offset), read.guard), read.buffer.dtype)


def new_tensor(name: str, dtype: str, shape: Sequence[Index]) -> relax.Var:
    return relax.Var(name, relax.TensorType(list(map(size_expression, shape)), dtype))


def operation_of(nest: Nest, result: Buffer, operator: str, tensors: Tensors) -> Operation:
    position, tensor = Axis("p", product(nest.shape)), tensors.tensor(result)
    point: Mapping[Any, Index] = dict(zip(nest.kept, unflatten(position.index, nest.shape), strict=True))
    (value,) = substitute([nest.value], point)
    primitive = Primitive(position, nest.reduced if find([value], Fold) else (), value)
    inputs = tuple(find([value], Buffer))
    return Operation(relax.VarBinding(tensor, tensor), operator, result, primitive, inputs)


def in_order(
    producers: Mapping[Any, Operation],
    results: Iterable[Any],
    sources: Callable[[Operation], Sequence[Any]] = lambda operation: operation.inputs,
) -> list[Operation]:
    """The operations that lead to the results, each after its producers and otherwise in the given order."""
    needed, pending = set[Any](), list(results)
    while pending:
        if (each := pending.pop()) in producers and each not in needed:
            needed.add(each)
            pending += sources(producers[each])
    done: dict[Any, Operation] = {}
    stack = [each for each in reversed(list(producers)) if each in needed]
    while stack:
        if waiting := [each for each in sources(producers[stack[-1]]) if each in needed and each not in done]:
            stack += waiting
        else:
            done.setdefault(stack[-1], producers[stack[-1]])
            stack.pop()
    return list(done.values())
