"""Take a product before its operand is spread over more rows, and not after."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

import tvm
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from relay_passes.bindings import (
    Editor,
    array_of,
    as_constant,
    is_constant,
    known_shape,
    module_bindings,
    op_name,
    rewrite_bindings,
)
from relay_passes.derived_sizes import derived_sizes
from relay_passes.effects import exposed_variables
from relay_passes.expr.index import ONE, Index, Size, as_index, product
from relay_passes.expr.parse import Unreadable, dtype_of, parse_shape
from relay_passes.expr.term import find, substitute

LEAST_DEPTH = 16  # a shallower product costs about as much as the spreading does
_SPREADS = ("take", "repeat", "broadcast_to")
_BLENDS = {"add": (0, 1), "multiply": (0,), "where": (1, 2)}
"""With the operands that hold the rows. Any other is a table of weights or of choices."""
_MOST_STEPS = 64
_GROWTH = {1: 1, 128: 2, 4096: 2}
"""With every open size at one of these values, by how many times the rows must at least grow."""


def ProductsFirst() -> tvm.transform.Pass:
    """Before: `y = concat(a, resize(b)) @ w`
    After:  `y = a @ w[:k] + resize(b @ w[k:])`

    It serves matmuls and 1×1 convolutions with a constant weight. Resizing and broadcasting are linear and
    treat all channels alike, so the two orders differ only in their rounding.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if not (spread := _spread_tensors(module)) or exposed_variables(module):  # it would read those later
            return module
        definitions = derived_sizes(module)

        def rewrite(editor: Editor, _: relax.Var, call: Expr) -> Expr | None:
            if (axes := _summed_axes(call)) is None:
                return None
            with suppress(Unreadable):
                return _Product(editor, call, axes, spread, definitions).rewritten()
            return None

        return relax.transform.DeadCodeElimination()(rewrite_bindings(module, rewrite))

    return tvm.transform.module_pass(run, 0, "ProductsFirst")


def _spread_tensors(module: tvm.IRModule) -> dict[Expr, int]:
    """Those that may copy or blend another's rows, with the number of operators that this takes."""
    steps: dict[Expr, int] = {}
    for binding in module_bindings(module):
        if (name := op_name(binding.value) or "") in _SPREADS or name in _BLENDS:
            unknown = _MOST_STEPS * (name in _BLENDS)
            before = max(steps.get(binding.value.args[n], unknown) for n in _BLENDS.get(name, (0,)))
            if before < _MOST_STEPS and known_shape(binding.var) is not None:
                steps[binding.var] = before + 1
    return steps


def _summed_axes(call: Any) -> tuple[int, int] | None:
    """Of the operand and of the weight, if each row of the result depends on the same row only."""
    name = op_name(call)
    if name not in ("matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d") or not is_constant(call.args[1]):
        return None
    if known_shape(call) is None or {dtype_of(each) for each in (call, *call.args)} != {"float32"}:
        return None
    if name == "matmul":
        return (call.ty.ndim - 1, 0) if call.args[1].ty.ndim == 2 else None
    attrs, taps = call.attrs, call.args[1].ty.shape.values[2:]
    layouts = attrs.data_layout[:2], attrs.kernel_layout[:2], attrs.out_layout
    is_pointwise = {int(n) for n in (*taps, *attrs.strides, attrs.groups)} == {1}
    is_plain = layouts == ("NC", "OI", attrs.data_layout) and not any(map(int, attrs.padding))
    return (1, 1) if is_pointwise and is_plain else None


class _Product:
    def __init__(
        self,
        editor: Editor,
        call: relax.Call,
        axes: tuple[int, int],
        spread: Container[Expr],
        definitions: Mapping[Size, Index],
    ) -> None:
        self._editor, self._call, self._definitions = editor, call, definitions
        (self._axis, self._weight_axis), self._may_be_spread = axes, spread
        self._origin = functools.cache(self._find_origin)

    def rewritten(self) -> Expr | None:
        whole: Any = self._editor.values.get(self._call.args[0])
        parts = [self._call.args[0]]
        if op_name(whole) == "concat" and int(whole.attrs.axis or 0) % whole.ty.ndim == self._axis:
            parts = list(getattr(self._editor.resolve(whole.args[0]), "fields", parts))
        is_fixed = all((n := self._channels(each)) is not None and n.value for each in parts)
        if not is_fixed or not any(map(self._pays, parts)):
            return None
        ends = list(itertools.accumulate((int(each.ty.shape[self._axis]) for each in parts), initial=0))
        rows = {n: list(range(*pair)) for n, pair in enumerate(itertools.pairwise(ends))}
        terms = [self._spread(each, rows.pop(n), {}) for n, each in enumerate(parts) if self._pays(each)]
        if rest := [parts[n] for n in rows]:
            joined = R.concat(rest, self._axis) if rest[1:] else rest[0]
            terms.append(self._times(joined, [row for each in rows.values() for row in each]))
        return functools.reduce(R.add, terms)

    def _times(self, x: Expr, rows: list[int]) -> Expr:
        weight = as_constant(array_of(self._call.args[1]).take(rows, self._weight_axis))
        return relax.Call(self._call.op, [x, weight], self._call.attrs)

    def _pays(self, x: Expr) -> bool:
        if (origin := self._origin(x)) is None or int(x.ty.shape[self._axis]) < LEAST_DEPTH:
            return False
        before, after = (
            substitute([product(parse_shape(e.ty.shape.values))], self._definitions)[0] for e in (origin, x)
        )
        sizes = find([after], Size)

        def grows(length: int, times: int) -> bool:
            (gain,) = substitute([after - times * before], dict.fromkeys(sizes, as_index(length)))
            return gain.value is not None and gain.value >= 0

        return all(itertools.starmap(grows, _GROWTH.items()))

    def _find_origin(self, x: Expr) -> Expr | None:
        """The one tensor whose rows `x` copies or blends."""
        if not (sources := self._sources(x)):
            return None
        if op_name(self._editor.values[x]) in _SPREADS:
            return sources[0] if (earlier := self._origin(sources[0])) is None else earlier
        origins = set(map(self._origin, sources))
        return origins.pop() if len(origins) == 1 else None

    def _sources(self, x: Expr) -> list[Expr]:
        """The operands in which the operator behind `x` is linear, and whose channels it leaves alone."""
        if x not in self._may_be_spread:
            return []
        call = self._editor.values[x]
        if (name := op_name(call)) in _BLENDS:
            sources = [call.args[n] for n in _BLENDS[name]]
            tables = (each for n, each in enumerate(call.args) if n not in _BLENDS[name])
            is_alike = all(self._channels(each) is ONE for each in tables)
            return sources * (is_alike and all(each.ty == x.ty for each in sources))
        source = call.args[0]
        if source.ty.ndim != x.ty.ndim or self._channels(source) is not self._channels(x):
            return []
        if name == "broadcast_to":
            return [source]
        return [source] * (call.attrs.axis is not None and int(call.attrs.axis) % x.ty.ndim != self._axis)

    def _channels(self, x: Expr) -> Index | None:
        """Its length along the summed axis, when it is broadcast against the operand."""
        shape, back = known_shape(x), self._axis - self._call.ty.ndim
        return None if shape is None else ONE if len(shape) < -back else parse_shape(shape)[back]

    def _spread(self, x: Expr, rows: list[int], done: dict[Expr, Expr]) -> Expr:
        """The product of `x` with these rows of the weight, taken at its origin."""
        if x not in done and self._origin(x) is None:
            done[x] = self._editor.emit(self._times(x, rows), "product")
        elif x not in done:
            call = self._editor.values[x]
            moved = _BLENDS.get(str(op_name(call)), (0,))
            operands = [self._spread(e, rows, done) if n in moved else e for n, e in enumerate(call.args)]
            if op_name(call) == "broadcast_to":
                shape = list(x.ty.shape.values)
                shape[self._axis] = self._call.ty.shape[self._axis]
                operands[1] = relax.ShapeExpr(shape)
            done[x] = self._editor.emit(relax.Call(call.op, operands, call.attrs), x.name)
        return done[x]
