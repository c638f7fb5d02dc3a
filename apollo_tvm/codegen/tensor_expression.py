"""The stages of a kernel as TE, over their canonical axes, for TVM's own schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import te, tirx

from apollo_tvm.codegen.instructions import Expr, convert, instruction, number
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.mdh.form import AtomicAdd, Mdh, Store
from apollo_tvm.mdh.streaming.form import Streamed
from relay_passes.expr.axes import digits
from relay_passes.expr.index import Axis, Index, Least, Quotient, as_index, unflatten
from relay_passes.expr.parse import size_expression
from relay_passes.expr.scalar import (
    TRUE,
    Apply,
    Buffer,
    Checked,
    Constant,
    Fold,
    IndexValue,
    Load,
    Lookup,
    NotNegative,
    Scalar,
    guarded,
    not_negative,
    select,
)
from relay_passes.expr.term import Term, find, substitute, walk
from relay_passes.refusal import Refusal
from relay_passes.scopes import one_at_a_time

MOST_NODES = 20_000  # TE has no shared values, so a ladder of diamonds doubles with each step
_INTRINSICS = ("exp", "log", "erf", "tanh", "sigmoid", "sin", "cos", "pow")
_FOLDS = {"max": tirx.Max, "min": tirx.Min}  # the forms that `rfactor` knows


class TensorExpression:
    """Each buffer has the shape in which its stage walks it, so a matmul reads `a[i, k] * b[k, j]`."""

    def __init__(self, computation: Computation) -> None:
        self.shapes: dict[Buffer, Sequence[Index]] = {}
        self._sizes = {size: tirx.Var(f"size{n}", "int64") for n, size in enumerate(computation.sizes)}
        self._tensors: dict[Buffer, te.Tensor] = {}
        self._folds: dict[Fold, tuple[te.Tensor, Sequence[Axis]]] = {}
        for n, buffer in enumerate(computation.inputs):
            views = ((mdh, load) for mdh in computation.stages for load in mdh.loads if load.buffer is buffer)
            axes = next(filter(None, (_axes_of(load, mdh.axes) for mdh, load in views)), None)
            self.shapes[buffer] = [axis.extent for axis in axes] if axes else [buffer.size]
            self._tensors[buffer] = te.placeholder(
                self._shape(self.shapes[buffer]), buffer.dtype, f"input{n}"
            )
        for n, mdh in enumerate(computation.stages):
            self._add_stage(mdh, f"stage{n}")
        inputs, outputs = (
            [self._tensors[b] for b in each] for each in (computation.inputs, computation.outputs)
        )
        self.arguments: list[Any] = [*inputs, *self._sizes.values(), *outputs]
        """For `te.create_prim_func`."""

    @staticmethod
    def of(computation: Computation) -> TensorExpression | Refusal:
        for mdh in computation.stages:
            if isinstance(mdh, Streamed):
                return Refusal("stream", "it is a stream, which `layers=1` would leave as plain stages")
            whole = _without_block(mdh)
            if not mdh.iterations:
                return Refusal("empty", "a tensor has no elements")
            if any(isinstance(store, AtomicAdd) for store in mdh.stores):
                return Refusal("opaque", "it adds atomically")
            if find(mdh.stores, Checked) or mdh.consulted:
                return Refusal("opaque", "it checks its values, which TE cannot")
            places = [_axes_of(s, mdh.axes) for s in mdh.swept_stores]
            if None in places + [_axes_of(s, whole.kept) for s in whole.stores]:
                return Refusal("opaque", "it stores through a view that is no permutation of its axes")
            if _tree_size(mdh.stores) > MOST_NODES:
                return Refusal("size", f"written out, it has over {MOST_NODES:,} operations")
        with one_at_a_time():
            return TensorExpression(computation)

    def _add_stage(self, mdh: Mdh, name: str) -> None:
        whole = _without_block(mdh)
        plain: dict[Scalar, Store] = {
            s.value: s for s in whole.stores if s.value in whole.folds and s.buffer.dtype == s.value.dtype
        }
        for n, fold in enumerate(whole.folds):
            axes = _axes_of(plain[fold], whole.kept) or () if fold in plain else whole.kept
            label = name if fold in plain and len(mdh.stores) == 1 else f"{name}_fold{n}"
            self._folds[fold] = self._folded(fold, axes, whole.reduced, label), axes
        stores = [(s, mdh.axes) for s in mdh.swept_stores] + [(s, whole.kept) for s in whole.stores]
        for n, (store, all_axes) in enumerate(stores):
            axes = _axes_of(store, all_axes) or ()
            self.shapes[store.buffer] = [axis.extent for axis in axes]
            self._tensors[store.buffer] = (
                self._folds[store.value][0]  # type: ignore[index]
                if plain.get(store.value) is store
                else self._stored(store, axes, f"{name}_store{n}" if len(stores) > 1 else name)
            )

    def _stored(self, store: Store, axes: Sequence[Axis], name: str) -> te.Tensor:
        return self._compute(axes, lambda at: convert(self._value(store.value, at), store.buffer.dtype), name)

    def _folded(self, fold: Fold, axes: Sequence[Axis], reduced: Sequence[Axis], name: str) -> te.Tensor:
        def combine(a: Expr, b: Expr) -> Expr:
            plain = fold.op in _FOLDS and fold.dtype != "bool"
            return _FOLDS[fold.op](a, b) if plain else _operation(fold.op, fold.dtype, [a, b])

        reducer = te.comm_reducer(combine, lambda _: self._value(fold.identity, {}))
        along = {a: te.reduce_axis((number(0, "int64"), *self._shape([a.extent])), a.name) for a in reduced}
        inside = {axis: each.var for axis, each in along.items()}
        return self._compute(
            axes, lambda at: reducer(self._value(fold.operand, at | inside), list(along.values())), name
        )

    def _compute(
        self, axes: Sequence[Axis], value: Callable[[dict[Axis, Expr]], Expr], name: str
    ) -> te.Tensor:
        return te.compute(
            self._shape([axis.extent for axis in axes]),
            lambda *point: value(dict(zip(axes, point, strict=True))),
            name,
            varargs_names=[axis.name for axis in axes],
        )

    def _shape(self, extents: Sequence[Index]) -> list[Expr]:
        return [size_expression(extent, self._sizes.__getitem__) for extent in extents]

    def _value(self, root: Scalar, point: Mapping[Axis, Expr]) -> Expr:
        known: dict[Term, Expr] = {**self._sizes, **point}  # type: ignore[dict-item]

        def get(term: Term) -> Expr:
            for each in walk([term], lambda t: t not in known and not isinstance(t, Fold | Load)):
                if each not in known:
                    known[each] = self._node(each, get)
            return known[term]

        return get(root)

    def _node(self, term: Term, get: Callable[[Term], Expr]) -> Expr:
        zero = number(0, "int64")
        match term:
            case Axis():  # one that this tensor does not vary along
                return zero
            case Index():
                terms = (math.prod(map(get, atoms), start=number(c, "int64")) for atoms, c in term.terms)
                return sum(terms, zero)
            case Quotient():
                return get(term.numerator) // tirx.max(get(term.denominator), 1)
            case Least():
                return tirx.min(get(term.first), get(term.second))
            case Lookup():  # TE cannot raise an error, and must not read outside
                return tirx.max(tirx.min(get(term.value), get(term.limit) - 1), zero)
            case Constant():
                return number(term.value, term.dtype)
            case IndexValue():
                return convert(get(term.index), term.dtype)
            case NotNegative():
                return get(term.index) >= zero
            case Fold():
                tensor, axes = self._folds[term]
                return tensor(*map(get, axes))
            case Load():
                coordinates = unflatten(term.offset, self.shapes[term.buffer])
                value = convert(self._tensors[term.buffer](*map(get, coordinates)), term.dtype)
                idle = number(0, term.dtype)
                return value if term.guard is TRUE else tirx.if_then_else(get(term.guard), value, idle)
        assert isinstance(term, Apply)
        return _operation(term.op, term.dtype, list(map(get, term.operands)))


def _operation(op: str, dtype: str, operands: Sequence[Expr]) -> Expr:
    if op in _INTRINSICS:
        return getattr(tirx, "power" if op == "pow" else op)(*operands)
    return instruction(op, dtype, operands, lambda value: value, wraps=False)


def _axes_of(access: Load | Store, axes: Sequence[Axis]) -> list[Axis] | None:
    """Slowest first, if it walks its whole buffer densely."""
    order = digits(access.offset, axes, access.buffer.size)
    return None if order is None else order[::-1]


def _without_block(mdh: Mdh) -> Mdh:
    """The final stores alone, with the runs of a split reduction as a kept axis."""
    mdh = replace(mdh, stores=tuple(mdh.final_stores))
    if mdh.block is None:
        return mdh
    axis, length = mdh.block
    run, within = Axis("run", axis.extent.ceildiv(length)), Axis(axis.name + "_within", as_index(length))
    at = run.index * length + within.index
    inside, mdh = not_negative(axis.extent - 1 - at), mdh.substituted({axis: at}).with_axes({axis: [within]})
    folds = {f: Fold(f.op, select(inside, guarded(f.operand, inside), f.identity)) for f in mdh.folds}
    return Mdh((run, *mdh.kept), mdh.reduced, tuple(substitute(mdh.stores, folds)))


def _tree_size(roots: Sequence[Term]) -> int:
    sizes: dict[Term, int] = {}
    for term in walk(roots):
        sizes[term] = 1 + sum(sizes[child] for child in term.children if not isinstance(child, Index))
    return max(sizes.values())
