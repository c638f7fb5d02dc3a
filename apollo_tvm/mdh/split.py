"""Split a reduction into partial results and a second step."""

from __future__ import annotations

from dataclasses import replace

from apollo_tvm.mdh.canonical import Form, canonical, form_of, memory_order
from apollo_tvm.mdh.form import Mdh, store
from relay_passes.expr.index import Axis, flatten, product
from relay_passes.expr.scalar import Buffer, Fold, load

# These decide rounding, so they must not depend on the machine or the thread count.
LONGEST_CHAIN = 1024  # of additions into one accumulator
SPLIT_ITERATIONS = 1 << 17  # below this, a second launch costs more than it can gain
BLOCK_ITERATIONS = 1 << 15
FEW_OUTPUTS = 4
WIDE_OUTPUT = 1 << 13  # columns that are enough to share among cores
LANES = 64


def split_reduction(mdh: Mdh, name: str) -> list[Mdh]:
    """The steps of `mdh`: itself, unless it has few outputs or its sums are very long."""
    block = _block(mdh)
    if block is None:
        return [mdh]
    axis, length = block
    blocks = Axis("blocks", axis.extent.ceildiv(length))
    shape = [blocks.extent, *(kept.extent for kept in mdh.kept)]
    inside = [kept.index for kept in mdh.kept]
    partials = {fold: Buffer(f"{name}.{n}", fold.dtype, product(shape)) for n, fold in enumerate(mdh.folds)}
    written = flatten([axis.index // length, *inside], shape)
    stores = (*mdh.swept_stores, *(store(buffer, written, fold) for fold, buffer in partials.items()))
    read = flatten([blocks.index, *inside], shape)
    second = Mdh(mdh.kept, (blocks,), tuple(mdh.final_stores))
    second = second.substituted({fold: Fold(fold.op, load(b, read)) for fold, b in partials.items()})
    return [replace(mdh, stores=stores, block=block), *split_reduction(canonical(second), name + "s")]


def _block(mdh: Mdh) -> tuple[Axis, int] | None:
    form = form_of(mdh)
    if form not in (Form.ALL_REDUCE, Form.X_REDUCE, Form.Y_REDUCE) or mdh.iterations == 0:
        return None
    order = memory_order(mdh)
    outputs = product(axis.extent for axis in mdh.kept).hint
    outer = product(axis.extent for axis in order[: order.index(mdh.reduced[0])]).hint
    folded = mdh.iterations // outputs
    chain = folded if form is Form.Y_REDUCE else folded // min(LANES, mdh.reduced[-1].extent.hint)
    few = outer < FEW_OUTPUTS and outputs // outer < WIDE_OUTPUT and mdh.iterations >= SPLIT_ITERATIONS
    if not few and (chain <= LONGEST_CHAIN or all(fold.op != "add" for fold in mdh.folds)):
        return None
    axis = max(mdh.reduced, key=lambda axis: min(axis.extent.hint, 16))
    extent = axis.extent.hint
    length = max(BLOCK_ITERATIONS * extent * outer // mdh.iterations, 32 * extent // folded, 1)
    length = min(length, max(LONGEST_CHAIN * extent // max(chain, 1), 1))
    length = 1 << length.bit_length() - 1
    return (axis, length) if length < extent else None
