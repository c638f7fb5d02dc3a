"""Emit a loop whose body is written by a Python function, in terms of the tensors around it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.sizes.checks import sizes_bound_by
from apollo_tvm.frontend.sizes.derived import DerivedSizes
from apollo_tvm.frontend.sizes.lengths import require, shape_expr, shape_of, size_expr
from relay_passes.bindings import all_bindings, known_shape
from relay_passes.expr.index import Index, Size, as_index, greatest, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.term import find
from relay_passes.limits import MAX_ELEMENTS
from relay_passes.nodes import Loop

Step = Callable[[Index, Sequence[Expr]], Sequence[Expr]]
"""From the step's number and the states, to the next states and a row for each stack."""


def emit_loop(
    builder: relax.BlockBuilder,
    derived: DerivedSizes,
    count: Index,
    states: Sequence[Expr],
    step: Step,
    is_conditional: bool = False,
) -> list[Expr]:
    """The last states, and the stacks. A conditional loop also ends when its first state is false."""
    states = list(map(builder.normalize, states))
    number, shapes = Size(tirx.Var("step", "int64")), list(map(shape_of, states))
    opened: dict[tuple[int, int], Size] = {}
    while True:  # again with a length open, as long as a step changes one
        given = [relax.Var("state", _type(shape, x)) for shape, x in zip(shapes, states, strict=True)]
        body = _body(builder, step, number.index, given)
        if not (changed := set(_changed_axes(given, body.body.fields)) - opened.keys()):
            break
        for n, axis in sorted(changed):
            opened[n, axis] = Size(tirx.Var("carried", "int64"))
            shapes[n][axis] = opened[n, axis].index
    free = (x for x in relax.analysis.free_vars(body) if x not in set(given) and not tvm.ir.is_prim_expr(x))
    captured = {x: relax.Var(x.name, x.ty) for x in free}
    body = tvm_ffi.structural_map(body, (relax.Var, lambda x: captured.get(x, x)), order="pre")
    own = {number, *opened.values(), *_bound_in(body)}
    sizes = _outer_sizes(derived, [*given, *captured.values()], body, own)
    rows = body.body.fields[len(states) :]
    if any(own & set(find(map(derived.expanded, shape_of(row)), Size)) for row in rows):
        raise NotImplementedError("the shape of an output that is stacked must be the same in every step")
    for row in () if is_conditional else rows:
        most = as_index(MAX_ELEMENTS) // greatest(product(shape_of(row)), 1)
        require(builder, count, most, "a loop", f"to stack at most {MAX_ELEMENTS:,} elements")
    first = relax.Var("sizes", relax.ShapeType([size.variable for size in (number, *sizes)]))
    returned = relax.TupleType([_type(None, each) for each in body.body.fields])
    function = relax.Function([first, *given, *captured.values()], body, returned)
    name = builder.add_func(builder.normalize(function), "loop")
    variables, row_shapes = [size.variable for size in sizes], [row.ty.shape for row in rows]
    loop = Loop(name, size_expr(count), variables, states, list(captured), row_shapes, is_conditional)
    types = [_type(None if any(m == n for m, _ in opened) else shapes[n], x) for n, x in enumerate(given)]
    types += [_type(None if is_conditional else [count, *shape_of(row)[1:]], row) for row in rows]
    whole = builder.emit(loop.call(types))
    known = [shape_of(x) for x in given] + [[number.index, *shape_of(row)[1:]] for row in rows]
    return [_named(builder, builder.emit(whole[n]), shape, own) for n, shape in enumerate(known)]


def at_step(builder: relax.BlockBuilder, x: Expr, axis: int, step: Index) -> Expr:
    """`x[step]` along an axis. The loop keeps the step on it."""

    def compute(data: te.Tensor, at: Any) -> te.Tensor:
        shape = [*data.shape[:axis], *data.shape[axis + 1 :]]
        return te.compute(shape, lambda *i: data(*i[:axis], at[0], *i[axis:]), "item")

    return builder.emit_te(compute, builder.normalize(x), shape_expr([step]), primfunc_name_hint="item")


def _type(shape: Sequence[Index] | None, like: Expr) -> relax.TensorType:
    if shape is None:
        return relax.TensorType(dtype=dtype_of(like), ndim=like.ty.ndim)
    return relax.TensorType(shape_expr(shape), dtype_of(like))


def _body(
    builder: relax.BlockBuilder, step: Step, number: Index, states: Sequence[relax.Var]
) -> relax.SeqExpr:
    builder._begin_binding_block()
    try:
        made = list(step(number, states))
        rows = (R.expand_dims(row, 0) for row in made[len(states) :])
        results = list(map(builder.emit, [*made[: len(states)], *rows]))
    finally:
        block = builder._end_block()
    return relax.SeqExpr([block], relax.Tuple(results))


def _changed_axes(before: Sequence[Expr], after: Sequence[Expr]) -> Iterator[tuple[int, int]]:
    for n, (old, new) in enumerate(zip(before, after, strict=False)):
        if (old.ty.ndim, dtype_of(old)) != (new.ty.ndim, dtype_of(new)):
            raise NotImplementedError("a value that is carried must keep its rank and its type")
        pairs = enumerate(zip(shape_of(old), shape_of(new), strict=True))
        yield from ((n, axis) for axis, (first, second) in pairs if first is not second)


def _bound_in(body: relax.SeqExpr) -> set[Size]:
    casts = (binding for binding in all_bindings(body) if isinstance(binding, relax.MatchCast))
    return {size for each in casts for size in sizes_bound_by(each.var) - _sizes_in([each.value.ty])}


def _sizes_in(parts: Sequence[Any]) -> set[Size]:
    found: set[Size] = set()

    def note(variable: tirx.Var) -> None:
        if tvm.ir.is_prim_expr(variable):
            found.add(Size(variable))
        else:
            found.update(map(Size, relax.analysis.tir_vars_in_type(variable.ty)))

    for part in parts:
        tvm_ffi.structural_walk(part, (tirx.Var, note))
    return found


def _outer_sizes(
    derived: DerivedSizes, parameters: Sequence[relax.Var], body: relax.SeqExpr, own: set[Size]
) -> list[Size]:
    """A length that is derived from one of the body's is defined in there, and needs its other sources."""
    outer = set()
    for size in _sizes_in([*parameters, body]) - own:
        sources = set(find([derived.expanded(size.index)], Size))
        outer |= {size} if own.isdisjoint(sources) else sources - own
    return sorted(outer, key=lambda size: (str(size), size.serial))


def _named(builder: relax.BlockBuilder, result: Expr, shape: Sequence[Index], own: set[Size]) -> Expr:
    if known_shape(result) is not None:
        return result
    lengths = [Size(tirx.Var("looped", "int64")).index if own & set(n.children) else n for n in shape]
    return builder.match_cast(result, _type(lengths, result))
