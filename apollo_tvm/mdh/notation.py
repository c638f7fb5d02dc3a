"""Print an MDH in the notation of the MDH paper."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from apollo_tvm.mdh.canonical import memory_order
from apollo_tvm.mdh.contraction import find_contraction
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.streaming.form import Streamed
from relay_passes.expr import scalar
from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import Axis, Index, unflatten
from relay_passes.expr.scalar import Apply, Buffer, Load, Scalar
from relay_passes.expr.term import Term, walk

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}
Labels = Mapping[Buffer, tuple[str, Sequence[Index]]]


def notation(mdh: Mdh, labels: Labels) -> tuple[str, str]:
    """The iteration space, and `out_view(…) ∘ md_hom(f, (⊗1, …, ⊗D)) ∘ inp_view(…)`.

    `labels` gives each buffer's name and shape. The arguments of `f` are the input views, in
    order: x1, x2 and so on.
    """
    mdh = mdh.rewritten(scalar.without_rare_cases)
    mdh, axes = (mdh, list(mdh.axes)) if isinstance(mdh, Streamed) else _along_tensor_axes(mdh, labels)
    point = _tuple(axis.name for axis in axes)

    def view(buffer: Buffer, offset: Index, guard: Scalar) -> str:
        name, shape = labels[buffer]
        if guard is not scalar.TRUE:  # it may lie outside the tensor, where it has no coordinates
            return f"{name}: {point} ↦ [{offset}] if {_function([guard], {})}"
        return f"{name}: {point} ↦ {_tuple(map(str, unflatten(offset, shape)))}"

    names: dict[Term, str] = {load: f"x{n}" for n, load in enumerate(mdh.loads, 1)}
    stages = _streamed(mdh, names) if isinstance(mdh, Streamed) else _plain(mdh, axes, names)
    outputs = ", ".join(view(s.buffer, s.offset, s.guard) for s in mdh.final_stores + mdh.swept_stores)
    inputs = ", ".join(view(load.buffer, load.offset, load.guard) for load in mdh.loads)
    space = ", ".join(f"{axis.name} < {axis.extent}" for axis in axes)
    return space, " ∘ ".join([f"out_view({outputs})", *stages, f"inp_view({inputs})"])


def _plain(mdh: Mdh, axes: Sequence[Axis], names: dict[Term, str]) -> list[str]:
    ops = [_SYMBOLS.get(fold.op, fold.op) for fold in mdh.folds]
    combine = ["++" if axis in mdh.kept else ops[0] if len(ops) == 1 else _tuple(ops) for axis in axes]
    inner = [fold.operand for fold in mdh.folds] + [store.value for store in mdh.swept_stores]
    final = [store.value for store in mdh.final_stores]
    stages = [f"md_hom({_function(inner or final, names)}, {_tuple(combine)})"]
    if mdh.folds and final != mdh.folds:
        names |= {fold: f"r{n}" for n, fold in enumerate(mdh.folds, 1)}
        stages.insert(0, f"map({_function(final, names)})")
    return stages


def _streamed(mdh: Streamed, names: dict[Term, str]) -> list[str]:
    """`z` is the inner sum, and `w` a score's decay from the running maximum."""
    folds, kept = [mdh.peak, *mdh.sums], ["++"] * len(mdh.kept)
    product = f"md_hom(z = {_function([mdh.inner.operand], names)}, {_tuple([*kept, '++', '+'])})"
    names |= {mdh.inner: "z", mdh.decay: "w"}
    combine = _tuple(["max", *["rescaled +"] * len(mdh.sums)])
    sweep = f"md_hom({_function([fold.operand for fold in folds], names)}, {_tuple([*kept, combine])})"
    names |= {fold: f"r{n}" for n, fold in enumerate(folds, 1)}
    return [f"map({_function([store.value for store in mdh.stores], names)})", sweep, product]


def _along_tensor_axes(mdh: Mdh, labels: Labels) -> tuple[Mdh, list[Axis]]:
    """Undo the merging of axes, so that views read `(i1, i2)` and not `(i//8, i%8)`."""
    plain = (access for access in mdh.accesses if access.guard is scalar.TRUE)
    coordinates = [c for access in plain for c in unflatten(access.offset, labels[access.buffer][1])]
    roots: list[Any] = [*mdh.stores, *coordinates]
    parts, roots = split_axes(mdh.axes, roots)
    order = memory_order(mdh) if mdh.reduced and not find_contraction(mdh) else mdh.axes
    mdh = replace(mdh, stores=tuple(roots[: len(mdh.stores)])).with_axes(parts)
    pieces = (part for axis in order for part in parts[axis])
    names = {part: Axis(f"i{n}", part.extent) for n, part in enumerate(pieces, 1)}
    return mdh.renamed(names), list(names.values())


def _tuple(parts: Iterable[str]) -> str:
    return f"({', '.join(parts)})"


def _function(results: Sequence[Scalar], arguments: Mapping[Term, str]) -> str:
    """A value that is used twice gets a name, so the text grows no faster than the DAG."""
    names = dict(arguments)
    if len(results) == 1 and names.get(results[0]) == "x1":
        return "id"
    only = results[0]
    if (
        len(results) == 1
        and isinstance(only, Apply)
        and [names.get(x) for x in only.operands] == ["x1", "x2"]
    ):
        return _SYMBOLS.get(only.op, only.op)
    terms = walk(results, lambda term: isinstance(term, Apply) and term not in names)
    uses = Counter(child for term in terms if isinstance(term, Apply) for child in term.operands)
    steps: list[str] = []
    for term in (term for term in terms if term not in names):
        names[term] = _text(term, names)
        if isinstance(term, Apply) and (uses[term] > 1 or len(names[term]) > 200):
            steps.append(f"t{len(steps) + 1} = {names[term]}")
            names[term] = f"t{len(steps)}"
    last = _tuple(names[result] for result in results) if len(results) > 1 else names[only]
    return "; ".join([*steps, last])


def _text(term: Term, names: Mapping[Term, str]) -> str:
    match term:
        case scalar.Constant():
            return f"{term.value:.7g}" if scalar.is_float(term.dtype) else str(term.value)
        case scalar.IndexValue():
            return f"({term.index})"
        case scalar.NotNegative():
            return f"({term.index} >= 0)"
        case Load():
            return f"{term.buffer.name}[{term.offset}]"
        case Apply() if term.op in _SYMBOLS:
            return f"({f' {_SYMBOLS[term.op]} '.join(names[operand] for operand in term.operands)})"
        case Apply():
            return (term.dtype if term.op == "cast" else term.op) + _tuple(names[x] for x in term.operands)
    raise TypeError(f"no notation for {type(term).__name__}")
