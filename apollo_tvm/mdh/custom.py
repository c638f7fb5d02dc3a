"""Operators that users write in MDH notation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from relay_passes.expr.index import Axis
from relay_passes.expr.parse import Parser, parse_size

View = Callable[..., Sequence[Any]]
_REDUCERS = {
    "+": te.sum,
    "*": te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t)),
    "max": te.max,
    "min": te.min,
}


def md_hom(
    f: Callable[..., Any],
    combine: Sequence[str],
    inp_view: Sequence[View | Sequence[View]],
    out_view: View,
    extents: Sequence[Any] | None = None,
    name: str = "md_hom",
) -> Callable[..., te.Tensor]:
    """`out_view ∘ md_hom(f, combine) ∘ inp_view`, as a function for `BlockBuilder.emit_te`.

    `combine` has one operator for each dimension: `++` concatenates, and `+`, `*`, `max` or
    `min` reduces. A view maps the dimensions to a tensor's coordinates. `inp_view` has one view
    for each input, or a list of them for a stencil, and `f` takes one value for each view.
    A dimension's extent is that of an input axis that it indexes directly, or `extents[d]`.
    """
    reducers = set(combine) - {"++"}
    if len(reducers) > 1 or not reducers <= _REDUCERS.keys():
        raise ValueError(
            f"{name}: combine may hold '++' and one of {', '.join(_REDUCERS)}, not {sorted(reducers)}"
        )
    dimensions = [tirx.Var(f"i{d + 1}", "int64") for d in range(len(combine))]
    number = {dimension: d for d, dimension in enumerate(dimensions)}
    placed = [
        number.get(c, c) if isinstance(c, tirx.Var) else None if isinstance(c, int) and c == 0 else -1
        for c in out_view(*dimensions)
    ]
    if sorted(d for d in placed if d is not None) != [d for d, op in enumerate(combine) if op == "++"]:
        raise ValueError(f"{name}: out_view must list each '++' dimension once, and otherwise only 0")

    def operator(*tensors: te.Tensor) -> te.Tensor:
        if len(tensors) != len(inp_view):
            raise ValueError(f"{name}: inp_view describes {len(inp_view)} inputs, but {len(tensors)} came")
        reads = [
            (t, v)
            for t, views in zip(tensors, inp_view, strict=True)
            for v in ([views] if callable(views) else views)
        ]
        sizes = _extents(name, dimensions, reads, extents)
        folded = {d: te.reduce_axis((0, sizes[d]), f"i{d + 1}") for d, op in enumerate(combine) if op != "++"}

        def element(*coordinates: Any) -> Any:
            point = dict(zip(placed, coordinates, strict=True)) | {d: axis.var for d, axis in folded.items()}
            value = f(*(tensor(*view(*(point[d] for d in range(len(combine))))) for tensor, view in reads))
            return _REDUCERS[min(reducers)](value, list(folded.values())) if folded else value

        return te.compute([1 if d is None else sizes[d] for d in placed], element, name)

    operator.__name__ = name
    return operator


def _extents(
    name: str, dimensions: Sequence[Any], reads: Sequence[tuple[te.Tensor, View]], given: Sequence[Any] | None
) -> list[Any]:
    """Each dimension's extent, once it is proved that every view stays inside its tensor."""
    sizes = {
        d: n for d, n in zip(dimensions, given or [None] * len(dimensions), strict=True) if n is not None
    }
    stated = set(sizes)
    positions: list[tuple[Any, Any]] = []
    for tensor, view in reads:
        coordinates = view(*dimensions)
        if len(coordinates) != len(tensor.shape):
            raise ValueError(
                f"{name}: a view has {len(coordinates)} coordinates, "
                f"but its tensor has rank {len(tensor.shape)}"
            )
        positions += zip(coordinates, tensor.shape, strict=True)
    for coordinate, extent in positions:
        direct = isinstance(coordinate, tirx.Var) and coordinate not in stated
        if direct and parse_size(sizes.setdefault(coordinate, extent)) is not parse_size(extent):
            raise ValueError(
                f"{name}: {coordinate.name} indexes axes of lengths {sizes[coordinate]} and {extent}"
            )
    if unknown := [d.name for d in dimensions if d not in sizes]:
        raise ValueError(f"{name}: no input axis gives the extent of {unknown[0]}; pass extents=")
    parser = Parser({d: Axis(d.name, parse_size(tirx.convert(sizes[d]))).index for d in dimensions}, {})
    for coordinate, extent in positions:
        index, limit = parser.index(tirx.convert(coordinate)), parse_size(extent)
        if not index.within(limit):
            raise ValueError(f"{name}: the coordinate {index} may leave an axis of length {limit}")
    return [sizes[d] for d in dimensions]
