"""Split a reduction into partial results and a second step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from apollo_tvm.mdh.canonical import Form, canonical, form_of, memory_order
from apollo_tvm.mdh.contraction import Contraction, find_contraction
from apollo_tvm.mdh.form import AtomicAdd, Mdh, store
from relay_passes.expr.index import ONE, Axis, Index, as_index, flatten, product
from relay_passes.expr.scalar import (
    Buffer,
    Fold,
    Load,
    constant,
    guarded,
    is_float,
    load,
    not_negative,
    select,
)
from relay_passes.expr.term import find, substitute

# These decide rounding, so they must not depend on the machine or the thread count.
LONGEST_CHAIN = 1024  # of additions into one accumulator
SHORT_RUN, MANY_RUNS = 32, 32  # points
WIDE_OUTPUT = 1 << 13  # columns that are enough to share among cores or blocks


@dataclass(frozen=True)
class Reduction:
    form: Form
    iterations: int
    outputs: int
    outer: int
    """The points of the kept axes that lie outside all reduced ones."""


@dataclass(frozen=True)
class SplitRule:
    has_few_outputs: Callable[[Reduction], bool]
    """Too few to keep the machine busy."""
    lanes: int
    """Accumulators along a contiguous axis."""
    block_iterations: int
    shortest_block: int
    """Points folded into one partial result."""
    depth: int | None = None
    """Of a matmul's partial sums, if matmuls are split."""
    atomics: bool = False


def split_reduction(mdh: Mdh, name: str, rule: SplitRule) -> list[Mdh]:
    """The steps of `mdh`: itself, unless it has few outputs or its sums are very long."""
    if rule.depth and (roles := find_contraction(mdh)):
        return _split_depth(roles, name, rule, rule.depth)
    if run := _short_run(mdh):
        first = replace(mdh, kept=(*mdh.kept, run), reduced=tuple(a for a in mdh.reduced if a is not run))
        first, second = _two_steps(first, mdh.kept, run.index, run.extent, name, parts_last=True)
        return [*split_reduction(canonical(first), name + "s", rule), second]
    block = _block(mdh, rule)
    if block is None:
        return [mdh]
    axis, length = block
    first = replace(mdh, block=block)
    if rule.atomics and all(map(_adds_atomically, mdh.folds)):
        return _atomic_steps(first, name)
    first, second = _two_steps(first, mdh.kept, axis.index // length, axis.extent.ceildiv(length), name)
    return [first, *split_reduction(second, name + "s", rule)]


def _short_run(mdh: Mdh) -> Axis | None:
    """A few contiguous points between kept ones, as a group's channels are. They are folded last."""
    if form_of(mdh) not in (Form.X_REDUCE, Form.Y_REDUCE) or len(mdh.reduced) < 2:
        return None
    run = mdh.reduced[-1]
    if (run.extent.value or SHORT_RUN) >= SHORT_RUN or product(
        a.extent for a in mdh.reduced[:-1]
    ).hint < MANY_RUNS:
        return None
    reads = (read.offset for read in find(mdh.folds, Load))
    abuts = any(at.stride(run) is ONE and at.stride(axis) is run.extent for at in reads for axis in mdh.kept)
    return run if abuts else None


def _two_steps(
    mdh: Mdh, kept: tuple[Axis, ...], part: Index, parts: Index, name: str, parts_last: bool = False
) -> tuple[Mdh, Mdh]:
    blocks, extents = Axis("blocks", parts), [axis.extent for axis in kept]
    count, inside = product(extents), flatten([axis.index for axis in kept], extents)
    partials = {fold: Buffer(f"{name}.{n}", fold.dtype, parts * count) for n, fold in enumerate(mdh.folds)}
    written, read = (
        inside * parts + at if parts_last else at * count + inside for at in (part, blocks.index)
    )
    stores = (*mdh.swept_stores, *(store(buffer, written, fold) for fold, buffer in partials.items()))
    second = Mdh(kept, (blocks,), tuple(mdh.final_stores))
    second = second.substituted({fold: Fold(fold.op, load(b, read)) for fold, b in partials.items()})
    return replace(mdh, stores=stores), canonical(second)


def _adds_atomically(fold: Fold) -> bool:
    return fold.op == "add" and is_float(fold.dtype)


def _atomic_steps(mdh: Mdh, name: str) -> list[Mdh]:
    """Every block adds into the totals. A second step remains only for what is computed from them."""
    direct = [s for s in mdh.final_stores if isinstance(s.value, Fold) and s.buffer.dtype == s.value.dtype]
    rest = Mdh(mdh.kept, (), tuple(s for s in mdh.final_stores if s not in direct))
    shape = [axis.extent for axis in mdh.kept]
    at = flatten([axis.index for axis in mdh.kept], shape)
    totals = {fold: Buffer(f"{name}.{n}", fold.dtype, product(shape)) for n, fold in enumerate(rest.folds)}
    added = [*direct, *(store(buffer, at, fold) for fold, buffer in totals.items())]
    first = replace(
        mdh, stores=(*mdh.swept_stores, *(AtomicAdd(s.buffer, s.offset, s.value, s.guard) for s in added))
    )
    second = rest.substituted({fold: load(buffer, at) for fold, buffer in totals.items()})
    return [first, canonical(second)] if rest.stores else [first]


def _split_depth(roles: Contraction, name: str, rule: SplitRule, shortest: int) -> list[Mdh]:
    """A deep matmul with few results becomes a batch of shallower ones, and their sum."""
    mdh = roles.mdh
    results = product(axis.extent for axis in mdh.kept).hint
    depth = product(axis.extent for axis in mdh.reduced).hint
    if depth < (4 if results <= 16 * WIDE_OUTPUT else 32) * shortest:
        return [mdh]
    length = shortest * (1 if results <= 16 * WIDE_OUTPUT else 16)
    mdh, whole = mdh.merged(mdh.reduced, "depth")
    part, within = Axis("part", whole.extent.ceildiv(length)), Axis("within", as_index(length))
    at = part.index * length + within.index
    inside = not_negative(whole.extent - 1 - at)
    factors = substitute(mdh.folds[0].operand.children, {whole: at})
    left, right = (select(inside, guarded(f, inside), constant(0, f.dtype)) for f in factors)  # type: ignore[arg-type,attr-defined]
    batch = Mdh(
        (part, *mdh.kept), (within,), mdh.substituted({mdh.folds[0]: Fold("add", left * right)}).stores
    )
    first, second = _two_steps(batch, mdh.kept, part.index, part.extent, name)
    return [first, *split_reduction(second, name + "s", rule)]


def _block(mdh: Mdh, rule: SplitRule) -> tuple[Axis, int] | None:
    form = form_of(mdh)
    if form not in (Form.ALL_REDUCE, Form.X_REDUCE, Form.Y_REDUCE) or mdh.iterations == 0:
        return None
    order = memory_order(mdh)
    outputs = product(axis.extent for axis in mdh.kept).hint
    outer = product(axis.extent for axis in order[: order.index(mdh.reduced[0])]).hint
    folded = mdh.iterations // outputs
    chain = folded if form is Form.Y_REDUCE else folded // min(rule.lanes, mdh.reduced[-1].extent.hint)
    few = rule.has_few_outputs(Reduction(form, mdh.iterations, outputs, outer))
    if not few and (chain <= LONGEST_CHAIN or all(fold.op != "add" for fold in mdh.folds)):
        return None
    axis = max(mdh.reduced, key=lambda axis: min(axis.extent.hint, 16))
    extent = axis.extent.hint
    length = rule.block_iterations * extent * outer // mdh.iterations
    length = max(length, rule.shortest_block * extent // folded, 1)
    length = min(length, max(LONGEST_CHAIN * extent // max(chain, 1), 1))
    length = 1 << length.bit_length() - 1
    return (axis, length) if length < extent else None
