"""Operators that users write in MDH notation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from numbers import Integral
from typing import Any

import tvm_ffi
from tvm import te, tirx

from apollo_tvm.codegen.buffers import size_expression
from apollo_tvm.frontend.custom.views import Position, infer_extents, invert, read_index
from relay_passes.expr.index import ZERO, Axis, Index, Size, as_index, flatten, greatest
from relay_passes.expr.parse import dtype_of, parse_size

View = Callable[..., Any]
Views = View | Sequence[View]
_JOIN = "++"
_REDUCERS = {
    "+": te.sum,
    "*": te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t)),
    "max": te.max,
    "min": te.min,
}


def md_hom(
    f: Callable[..., Any],
    combine: Sequence[str | Sequence[str]],
    inp_view: Sequence[Views],
    out_view: View | Sequence[Views],
    extents: Sequence[Any] | None = None,
    name: str = "md_hom",
    *,
    indices: bool = False,
    out_shapes: Sequence[Sequence[Any] | None] | None = None,
) -> Callable[..., Any]:
    """`out_view ∘ md_hom(f, combine) ∘ inp_view`, as a function for `BlockBuilder.emit_te`.

    `combine` has one operator for each dimension: `++` concatenates, and `+`, `*`, `max` or `min`
    reduces; a tuple of those has one for each result. A view maps the dimensions to a tensor's
    coordinates. `inp_view` has one view for each input, or a list of them for a stencil, and `f`
    takes one value for each view, after the point if `indices`. `out_view` is one view, or a list
    like `inp_view`, and `f` returns one value for each view. docs/extending.md has the details.
    """
    try:
        definition = _Definition.of(f, combine, inp_view, out_view, extents, name, indices, out_shapes)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None

    def tensors_of(*inputs: te.Tensor) -> Any:
        try:
            outputs = definition.with_sizes_of(inputs).outputs(inputs)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        return outputs if len(outputs) > 1 else outputs[0]

    tensors_of.__name__ = name
    return tensors_of


@dataclass(frozen=True)
class _Definition:
    f: Callable[..., Any]
    name: str
    dimensions: Sequence[tirx.Var]
    combines: Sequence[Sequence[str]]
    """For each result, and each dimension."""
    reads: Sequence[Sequence[View]]
    writes: Sequence[Sequence[View]]
    extents: Sequence[Any]
    shapes: Sequence[Sequence[Any] | None]
    takes_point: bool

    @staticmethod
    def of(
        f: Callable[..., Any],
        combine: Sequence[str | Sequence[str]],
        inp_view: Sequence[Views],
        out_view: View | Sequence[Views],
        extents: Sequence[Any] | None,
        name: str,
        indices: bool,
        shapes: Sequence[Sequence[Any] | None] | None,
    ) -> _Definition:
        reads, writes = _listed("inp_view", inp_view), _listed("out_view", out_view)
        if not (results := sum(map(len, writes))) or not all(writes):
            raise ValueError("out_view needs a view for each output")
        operators = [[each] * results if isinstance(each, str) else list(each) for each in combine]
        for each in operators:
            if len(each) != results or not (set(each) <= _REDUCERS.keys() or set(each) == {_JOIN}):
                raise ValueError(
                    f"combine may hold '++', one of {', '.join(_REDUCERS)}, or a tuple of those four "
                    f"with one for each of the {results} results; not {', '.join(dict.fromkeys(each))}"
                )
        for what, given, count in (("extents", extents, len(combine)), ("out_shapes", shapes, len(writes))):
            if given is not None and len(given) != count:
                raise ValueError(f"{what} has {len(given)} entries, and needs {count}")
        dimensions = [tirx.Var(f"i{d + 1}", "int64") for d in range(len(combine))]
        combines = [[each[n] for each in operators] for n in range(results)]
        extents = [None] * len(combine) if extents is None else extents
        shapes = [None] * len(writes) if shapes is None else shapes
        return _Definition(f, name, dimensions, combines, reads, writes, extents, shapes, indices)

    def with_sizes_of(self, inputs: Sequence[te.Tensor]) -> _Definition:
        """`emit_te` gives its tensors copies of the graph's size variables, so those are found by name."""
        sizes = {
            n.name: n
            for tensor in inputs
            for each in tensor.shape
            for n in tirx.analysis.undefined_vars(each)
        }

        def own(value: Any, point: Sequence[Any] = ()) -> Any:
            def variable(each: tirx.Var) -> tirx.Var:
                if any(each.same_as(other) for other in point):
                    return each
                if each.name not in sizes:
                    raise ValueError(f"it uses the size {each.name}, which is in no input's shape")
                return sizes[each.name]

            return None if value is None else tvm_ffi.structural_map(_integer(value), (tirx.Var, variable))

        def mapped(view: View) -> View:
            return lambda *point: [own(each, point) for each in _coordinates(view, point)]

        return replace(
            self,
            reads=[list(map(mapped, views)) for views in self.reads],
            writes=[list(map(mapped, views)) for views in self.writes],
            extents=list(map(own, self.extents)),
            shapes=[None if shape is None else list(map(own, shape)) for shape in self.shapes],
        )

    def outputs(self, inputs: Sequence[te.Tensor]) -> list[te.Tensor]:
        if len(inputs) != len(self.reads):
            raise ValueError(f"inp_view describes {len(self.reads)} inputs, but {len(inputs)} came")
        positions: list[Position] = []
        for tensor, view in self._reads(inputs):
            if len(coordinates := _coordinates(view, self.dimensions)) != len(tensor.shape):
                raise ValueError(
                    f"a view has {len(coordinates)} coordinates, but its tensor has rank {len(tensor.shape)}"
                )
            positions += zip(coordinates, map(parse_size, tensor.shape), strict=True)
        given = [None if each is None else _length(each) for each in self.extents]
        lengths = infer_extents(self.dimensions, positions, given)
        axes = {d: Axis(d.name, length) for d, length in zip(self.dimensions, lengths, strict=True)}
        numbers = itertools.count()
        return [
            self._output(inputs, axes, [(next(numbers), view) for view in views], shape)
            for views, shape in zip(self.writes, self.shapes, strict=True)
        ]

    def _reads(self, inputs: Sequence[te.Tensor]) -> list[tuple[te.Tensor, View]]:
        return [(tensor, view) for tensor, views in zip(inputs, self.reads, strict=True) for view in views]

    def _output(
        self,
        inputs: Sequence[te.Tensor],
        axes: Mapping[tirx.Var, Axis],
        views: Sequence[tuple[int, View]],
        given: Sequence[Any] | None,
    ) -> te.Tensor:
        """An output view is turned round: each element finds the point that it comes from, or is 0."""
        kept = [d for d, op in zip(self.dimensions, self.combines[0], strict=True) if op == _JOIN]
        point = [d if any(d.same_as(each) for each in kept) else _integer(0) for d in self.dimensions]
        places = [[read_index(c, axes) for c in _coordinates(view, point)] for _, view in views]
        shape = _shape_for(places, given, any(axes[d].extent is ZERO for d in kept))
        variables = [tirx.Var(f"at{n}", "int64") for n in range(len(shape))]
        along = [Axis(each.name, length) for each, length in zip(variables, shape, strict=True)]
        element = flatten([axis.index for axis in along], shape)
        results = [self._combined(inputs, axes, number) for number, _ in views]
        if len({each.dtype for each in results}) > 1:
            raise ValueError("the results that share an output must have one type")
        sources = [invert(flatten(each, shape), [axes[d] for d in kept], element) for each in places]
        if ZERO in (axes[d].extent for d in kept):
            sources, results = [], results[:1]
        elif None in sources:
            raise ValueError("out_view must list each '++' dimension, so that no two points share an element")

        def value(*at: Any) -> Any:
            def written(index: Index) -> Any:
                return _expression(index, dict(zip(along, at, strict=True)))

            found = tirx.const(0, dtype_of(results[0](*[0] * len(kept))))
            for source, result in zip(filter(None, sources), results, strict=False):
                mine = result(*(written(source.point[axes[d]]) for d in kept))
                tests = [written(each) >= 0 for each in source.conditions]
                found = tirx.if_then_else(tirx.all(*tests), mine, found) if tests else mine
            return found

        return te.compute([_expression(length) for length in shape], value, self.name)

    def _combined(self, inputs: Sequence[te.Tensor], axes: Mapping[tirx.Var, Axis], number: int) -> te.Tensor:
        """A result over the `++` dimensions. Unlike reductions nest, with the last dimension innermost."""
        operators = dict(zip(self.dimensions, self.combines[number], strict=True))
        reducing = [d for d in reversed(self.dimensions) if operators[d] != _JOIN]
        runs = [(op, list(run)[::-1]) for op, run in itertools.groupby(reducing, operators.__getitem__)]

        def value(point: Mapping[tirx.Var, Any]) -> Any:
            return self._scalar(inputs, [point[d] for d in self.dimensions], number)

        free, name = list(self.dimensions), f"{self.name}_result{number}"
        for op, run in runs or [(_JOIN, [])]:
            free = [d for d in free if d not in set(run)]
            tensor = _reduced(value, op, {d: axes[d] for d in free}, {d: axes[d] for d in run}, name)
            value = partial(_element, tensor, free)  # type: ignore[assignment]
        return tensor

    def _scalar(self, inputs: Sequence[te.Tensor], point: Sequence[Any], number: int) -> Any:
        values = [tensor(*_coordinates(view, point)) for tensor, view in self._reads(inputs)]
        results = self.f(*[tuple(point)] * self.takes_point, *values)
        results = results if isinstance(results, tuple | list) else [results]
        if len(results) != len(self.combines):
            raise ValueError(f"f returns {len(results)} values, but out_view has {len(self.combines)} views")
        return tirx.convert(results[number])


def _reduced(
    value: Callable[[Mapping[tirx.Var, Any]], Any],
    op: str,
    free: Mapping[tirx.Var, Axis],
    folded: Mapping[tirx.Var, Axis],
    name: str,
) -> te.Tensor:
    along = {d: te.reduce_axis((_integer(0), _expression(axis.extent)), d.name) for d, axis in folded.items()}

    def element(*at: Any) -> Any:
        term = value(dict(zip(free, at, strict=True)) | {d: axis.var for d, axis in along.items()})
        return _REDUCERS[op](term, list(along.values())) if along else term

    return te.compute([_expression(axis.extent) for axis in free.values()], element, name)


def _element(tensor: te.Tensor, dimensions: Sequence[tirx.Var], point: Mapping[tirx.Var, Any]) -> Any:
    return tensor(*(point[d] for d in dimensions))


def _listed(what: str, views: View | Sequence[Views]) -> list[list[View]]:
    listed = [[each] if callable(each) else list(each) for each in ([views] if callable(views) else views)]
    if not all(map(callable, itertools.chain(*listed))):
        raise ValueError(f"{what} holds something that is no function of the dimensions")
    return listed


def _coordinates(view: View, point: Sequence[Any]) -> list[Any]:
    found = view(*point)
    return [_integer(each) for each in (found if isinstance(found, tuple | list) else [found])]


def _integer(value: Any) -> Any:
    return tirx.IntImm("int64", int(value)) if isinstance(value, Integral) else tirx.convert(value)


def _length(value: Any) -> Index:
    if ((length := read_index(_integer(value), {})).value or 0) < 0:
        raise ValueError(f"a length cannot be {length}")
    return length


def _shape_for(places: Sequence[Sequence[Index]], given: Sequence[Any] | None, is_empty: bool) -> list[Index]:
    """By default the least that holds every point."""
    if len({*map(len, places), len(places[0] if given is None else given)}) > 1:
        raise ValueError("the views and the shape of one output differ in rank")
    shape = []
    for n, coordinates in enumerate(zip(*places, strict=True)):
        ends = [_end(each, is_empty) for each in coordinates]
        shape.append(reduce(greatest, ends) if given is None else _length(given[n]))
        for each, end in zip(coordinates, ends, strict=True):
            if not is_empty and not (
                each.never_negative and (given is None or (shape[-1] - end).never_negative)
            ):
                raise ValueError(f"the coordinate {each} may leave an output's axis of length {shape[-1]}")
    return shape


def _end(coordinate: Index, is_empty: bool) -> Index:
    if (last := coordinate.extreme(True)) is None:
        if not isinstance(bound := coordinate.interval[1], Integral):
            raise ValueError(f"cannot tell how far the coordinate {coordinate} goes")
        last = as_index(int(bound))
    return greatest(last + 1, 0) if is_empty else last + 1


def _expression(index: Index, axes: Mapping[Axis, Any] | None = None) -> Any:
    return size_expression(
        index, lambda atom: atom.variable if isinstance(atom, Size) else (axes or {})[atom]
    )
