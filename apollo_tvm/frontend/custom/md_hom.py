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

from apollo_tvm.frontend.custom.combine import Combine, as_tuple, combined
from apollo_tvm.frontend.custom.views import Position, infer_extents, invert, read_index
from relay_passes.expr.index import ZERO, Axis, Index, Size, as_index, flatten, greatest
from relay_passes.expr.parse import dtype_of, parse_size, size_expression
from relay_passes.scopes import one_at_a_time

View = Callable[..., Any]
Views = View | Sequence[View]
Operator = str | Sequence[str] | Combine
Results = Callable[[Mapping[tirx.Var, Any]], Sequence[Any]]
_JOIN = "++"
_REDUCERS = {
    "+": te.sum,
    "*": te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t)),
    "max": te.max,
    "min": te.min,
}


def md_hom(
    f: Callable[..., Any],
    combine: Sequence[Operator],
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
    reduces; a tuple of those has one for each result, and a `Combine` takes all results as one tuple.
    A view maps the dimensions to a tensor's coordinates.

    `inp_view` has one view for each input, or a list of them for a stencil, and `f`
    takes one value for each view, after the point if `indices`. `out_view` is one view, or a list
    like `inp_view`, and `f` returns one value for each view. docs/extending.md has the details.
    """
    try:
        definition = _Definition.of(f, combine, inp_view, out_view, extents, name, indices, out_shapes)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None

    @one_at_a_time()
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
    operators: Sequence[str | tuple[str, ...] | Combine]
    reads: Sequence[Sequence[View]]
    writes: Sequence[Sequence[View]]
    extents: Sequence[Any]
    shapes: Sequence[Sequence[Any] | None]
    takes_point: bool

    @staticmethod
    def of(
        f: Callable[..., Any],
        combine: Sequence[Operator],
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
        operators = [each if isinstance(each, str | Combine) else tuple(each) for each in combine]
        finishes = any(isinstance(each, Combine) and each.finish for each in operators)
        for each in (each for each in operators if not isinstance(each, Combine)):
            names = [each] * results if isinstance(each, str) else each
            if (len(names) != results and not finishes) or not (
                set(names) <= _REDUCERS.keys() or set(names) == {_JOIN}
            ):
                raise ValueError(
                    f"combine may hold '++', one of {', '.join(_REDUCERS)}, a Combine, or a tuple of those "
                    f"four with one for each of the {results} results; "
                    f"not {', '.join(map(str, dict.fromkeys(names)))}"
                )
        operators = [
            each[0] if isinstance(each, tuple) and len(set(each)) == 1 else each for each in operators
        ]
        for what, given, count in (("extents", extents, len(combine)), ("out_shapes", shapes, len(writes))):
            if given is not None and len(given) != count:
                raise ValueError(f"{what} has {len(given)} entries, and needs {count}")
        dimensions = [tirx.Var(f"i{d + 1}", "int64") for d in range(len(combine))]
        extents = [None] * len(combine) if extents is None else extents
        shapes = [None] * len(writes) if shapes is None else shapes
        return _Definition(f, name, dimensions, operators, reads, writes, extents, shapes, indices)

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
                if any(
                    each.same_as(other)
                    for at in point
                    for other in tirx.analysis.undefined_vars(_integer(at))
                ):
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
        results = iter(self._combined(inputs, axes))
        return [
            self._output(axes, [(next(results), view) for view in views], shape)
            for views, shape in zip(self.writes, self.shapes, strict=True)
        ]

    def _reads(self, inputs: Sequence[te.Tensor]) -> list[tuple[te.Tensor, View]]:
        return [(tensor, view) for tensor, views in zip(inputs, self.reads, strict=True) for view in views]

    def _output(
        self,
        axes: Mapping[tirx.Var, Axis],
        views: Sequence[tuple[te.Tensor, View]],
        given: Sequence[Any] | None,
    ) -> te.Tensor:
        """An output view is turned round: each element finds the point that it comes from, or is 0."""
        kept = [d for d, op in zip(self.dimensions, self.operators, strict=True) if _keeps(op)]
        point = [d if any(d.same_as(each) for each in kept) else _integer(0) for d in self.dimensions]
        places = [[read_index(c, axes) for c in _coordinates(view, point)] for _, view in views]
        shape = _shape_for(places, given, any(axes[d].extent is ZERO for d in kept))
        variables = [tirx.Var(f"at{n}", "int64") for n in range(len(shape))]
        along = [Axis(each.name, length) for each, length in zip(variables, shape, strict=True)]
        element = flatten([axis.index for axis in along], shape)
        results = [result for result, _ in views]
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

    def _combined(self, inputs: Sequence[te.Tensor], axes: Mapping[tirx.Var, Axis]) -> list[te.Tensor]:
        """The results over the dimensions that are kept. Unlike operators nest, the last one innermost."""
        operators = dict(zip(self.dimensions, self.operators, strict=True))
        acting = [d for d in reversed(self.dimensions) if operators[d] != _JOIN]
        free, origin = dict(axes), dict.fromkeys(self.dimensions, _integer(0))
        values: Results = partial(self._scalars, inputs)
        for op, run in itertools.groupby(acting, operators.__getitem__):
            if isinstance(op, Combine):
                for d in run:
                    values = _along(op, values, free, d, self.name)
                    free = {
                        other: axis for other, axis in free.items() if op.is_prefix or not other.same_as(d)
                    }
                continue
            folded, count = {d: free.pop(d) for d in list(run)[::-1]}, len(values(origin))
            if len(names := [op] * count if isinstance(op, str) else op) != count:
                raise ValueError(f"combine has {len(names)} operators for {count} values")
            values = partial(_elements, _reduced(values, names, free, folded, self.name), list(free))
        if (count := len(values(origin))) != (views := sum(map(len, self.writes))):
            raise ValueError(f"f returns {count} values, but out_view has {views} views")
        return _reduced(values, [_JOIN] * count, free, {}, self.name)

    def _scalars(self, inputs: Sequence[te.Tensor], at: Mapping[tirx.Var, Any]) -> list[Any]:
        point = [at[d] for d in self.dimensions]
        values = [tensor(*_coordinates(view, point)) for tensor, view in self._reads(inputs)]
        return as_tuple(self.f(*[tuple(point)] * self.takes_point, *values))


def _keeps(operator: Operator) -> bool:
    return operator.is_prefix if isinstance(operator, Combine) else operator == _JOIN


def _along(op: Combine, values: Results, free: Mapping[tirx.Var, Axis], d: tirx.Var, name: str) -> Results:
    others = [other for other in free if not other.same_as(d)]

    def line(point: Sequence[Any], at: Any) -> Sequence[Any]:
        return values(dict(zip(others, point, strict=True)) | {d: at})

    shape = [_expression(free[other].extent) for other in others]
    result = combined(op, line, shape, _expression(free[d].extent), f"{name}_tree")
    return lambda point: result([point[other] for other in others], point.get(d))


def _reduced(
    values: Results,
    ops: Sequence[str],
    free: Mapping[tirx.Var, Axis],
    folded: Mapping[tirx.Var, Axis],
    name: str,
) -> list[te.Tensor]:
    def element(number: int, at: Sequence[Any]) -> Any:
        along = {
            d: te.reduce_axis((_integer(0), _expression(axis.extent)), d.name) for d, axis in folded.items()
        }
        term = values(dict(zip(free, at, strict=True)) | {d: axis.var for d, axis in along.items()})[number]
        return _REDUCERS[ops[number]](term, list(along.values())) if along else term

    shape = [_expression(axis.extent) for axis in free.values()]
    return [
        te.compute(shape, _taking_axes(partial(element, n)), f"{name}_result{n}") for n in range(len(ops))
    ]


def _taking_axes(element: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
    """TE reads a function's signature, and allows no other parameters."""
    return lambda *at: element(at)


def _elements(
    tensors: Sequence[te.Tensor], dimensions: Sequence[tirx.Var], point: Mapping[tirx.Var, Any]
) -> list[Any]:
    return [tensor(*(point[d] for d in dimensions)) for tensor in tensors]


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
