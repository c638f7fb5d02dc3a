"""Matmul and its kin, on a tile of registers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from apollo_tvm.codegen.lanes import lane_axis
from apollo_tvm.codegen.writer import Writer
from apollo_tvm.hardware import Cpu
from apollo_tvm.mdh.contraction import Contraction
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.schedule.cpu.loops import blocks, vector_at
from apollo_tvm.schedule.cpu.pointwise import pointwise
from apollo_tvm.schedule.tile_loop import nest
from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ONE, ZERO, Axis, Index, as_index, least
from relay_passes.expr.scalar import (
    TRUE,
    Buffer,
    Load,
    Scalar,
    Weight,
    bytes_of,
    constant,
    fma,
    load,
    not_negative,
    value_type,
)
from relay_passes.expr.term import substitute

DEPTH_UNROLL = 4
CACHE_LINE = 64


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int
    depth: int
    """Reduced iterations between two passes over the rows."""


@dataclass(frozen=True)
class Matrices:
    """A contraction with one axis for each role."""

    mdh: Mdh
    batch: tuple[Axis, ...]
    row: Axis
    column: Axis
    depth: Axis
    left: Scalar
    right: Scalar


def as_matrices(mdh: Mdh, roles: Contraction, merge_depth: bool = True) -> Matrices:
    """`mdh` may be a tile of the MDH in which `roles` was found."""
    by_name = {axis.name: axis for axis in mdh.kept}
    right_first = roles.mdh.folds[0].operand.children[0] is roles.right
    mdh, column = mdh.merged([by_name[axis.name] for axis in roles.columns], "n")
    mdh, row = mdh.merged([by_name[axis.name] for axis in roles.rows], "m")
    mdh, depth = mdh.merged(mdh.reduced, "k") if merge_depth else (mdh, mdh.reduced[-1])
    batch = tuple(by_name[axis.name] for axis in roles.batch)
    left, right = mdh.folds[0].operand.operands[:: -1 if right_first else 1]  # type: ignore[attr-defined]
    return Matrices(mdh, batch, row, column, depth, left, right)


def contraction(writer: Writer, matrices: Matrices, tile: RegisterTile, cpu: Cpu) -> None:
    """for panel of columns:  for block of depth:  for a few rows:
        for k:  registers += left[rows, k] * right[k, panel]
        out[rows, panel] = epilogue(registers)

    An operand is read in place if it can be, and otherwise packed, with its prologue applied.
    """
    m = matrices
    with nest(writer, m.batch) as point:
        left, right = substitute([m.left, m.right], point)
        if not is_direct(left, m.depth, None):
            left = _pack(writer, left, m.row, m.depth, m.depth.extent, cpu)
        for start, count in blocks(writer, m.column.extent, tile.vectors * cpu.lanes):
            column = Axis("j", count)
            here = {**point, m.column: start + column.index}
            panel = Matrices(
                m.mdh.substituted(here), (), m.row, column, m.depth, left, substitute([right], here)[0]
            )
            _panel(writer, panel, tile, cpu)


def is_direct(operand: Scalar, depth: Axis, column: Axis | None) -> bool:
    """Whether the inner loop can read an operand where it is."""
    if not isinstance(operand, Load) or operand.guard is not TRUE or operand.offset.stride(depth) is None:
        return False
    if column is None:
        return operand.buffer.dtype == operand.dtype
    return operand.offset.stride(column) is ONE and abs(operand.offset.coefficient(depth).hint) <= 256


def _pack(writer: Writer, operand: Scalar, outer: Axis, inner: Axis, pitch: Index, cpu: Cpu) -> Scalar:
    packed = writer.scratch("packed", operand.dtype, outer.extent * pitch)
    offset = outer.index * pitch + inner.index
    parts, stores = split_axes([outer, inner], [store(packed, offset, operand)])
    pointwise(writer, Mdh((*parts[outer], *parts[inner]), (), tuple(stores)), cpu)
    return load(packed, offset)


def _panel(writer: Writer, m: Matrices, tile: RegisterTile, cpu: Cpu) -> None:
    pitch = -(-int(m.column.extent.interval[1]) // cpu.lanes) * cpu.lanes
    dtype = value_type(m.mdh.folds[0].dtype)
    in_one_pass = m.depth.extent.interval[1] <= tile.depth
    sums = writer.scratch(
        "sums", dtype, (as_index(tile.rows) if in_one_pass else m.row.extent + tile.rows) * pitch
    )
    passes = ONE if in_one_pass else -least(-m.depth.extent.ceildiv(tile.depth), -1)
    with writer.loop(passes) as depth_pass:
        first = depth_pass * tile.depth
        even = m.depth.extent.exact_quotient(as_index(tile.depth)) is not None
        depth = Axis("d", as_index(tile.depth) if even else least(tile.depth, m.depth.extent - first))
        left, right = substitute([m.left, m.right], {m.depth: first + depth.index})
        if not is_direct(right, depth, m.column):
            right = _pack(writer, right, depth, m.column, as_index(pitch), cpu)
        block = Matrices(m.mdh, (), m.row, m.column, depth, left, right)
        for top, height in _row_blocks(writer, m.row.extent, tile.rows):
            slot = ZERO if in_one_pass else top * pitch
            _multiply(writer, block, _Block(top, height, tile.rows, pitch, sums, slot), depth_pass, cpu)
            with writer.when(not_negative(depth_pass + 1 - passes)):
                row = Axis("i", height)
                result = load(sums, slot + row.index * pitch + m.column.index)
                epilogue = m.mdh.substituted({m.mdh.folds[0]: result}).substituted({m.row: top + row.index})
                pointwise(writer, Mdh((row, m.column), (), epilogue.stores), cpu)


def _row_blocks(writer: Writer, extent: Index, rows: int) -> Iterator[tuple[Index, Index]]:
    if extent.value is not None:
        yield from blocks(writer, extent, rows)
    else:
        with writer.loop(extent.ceildiv(rows)) as block:
            yield block * rows, least(rows, extent - block * rows)


@dataclass(frozen=True)
class _Block:
    """Rows from `top` on, whose sums go to `sums[slot + row * pitch + column]`."""

    top: Index
    height: Index
    most_rows: int
    pitch: int
    sums: Buffer
    slot: Index


def _multiply(writer: Writer, m: Matrices, block: _Block, depth_pass: Index, cpu: Cpu) -> None:
    lane, rows = lane_axis(cpu.lanes).index, range(block.height.value or block.most_rows)
    columns = range(0, block.pitch, cpu.lanes)
    cells = {(r, c): r * block.pitch + c + lane for r in rows for c in columns}
    registers = writer.scratch("registers", block.sums.dtype, len(rows) * block.pitch)
    writer.assign([store(registers, at, constant(0, registers.dtype)) for at in cells.values()])
    # A short last block repeats its final row, so that one loop serves every height.
    lefts = [substitute([m.left], {m.row: block.top + least(r, block.height - 1)})[0] for r in rows]
    rights = {
        c: vector_at(as_index(c), m.column.extent - c, cpu.lanes).of(m.right, m.column, {}) for c in columns
    }
    for start, count in blocks(writer, m.depth.extent, DEPTH_UNROLL):
        with writer.loop(ONE if count.value else count) as step:
            _prefetch_next_panel(writer, m, block, start)
            for k in range(count.value or 1):
                here = {m.depth: start + step + k}
                for r in rows:
                    steps = [
                        store(registers, cells[r, c], fma(lefts[r], rights[c], load(registers, cells[r, c])))
                        for c in columns
                    ]
                    writer.assign(substitute(steps, here))
    # Each pass is summed on its own, which keeps rounding errors from growing with the depth.
    later = not_negative(depth_pass - 1)
    for condition, added in ((~later, False), (later, True)):
        with writer.when(condition):
            results = {block.slot + at: load(registers, at) for at in cells.values()}
            writer.assign(
                [store(block.sums, at, v + load(block.sums, at) if added else v) for at, v in results.items()]
            )


def _prefetch_next_panel(writer: Writer, m: Matrices, block: _Block, k: Index) -> None:
    """Weights come from far memory, so each block of rows fetches its share of the next panel."""
    right = m.right
    if not isinstance(right, Load) or not isinstance(right.buffer, Weight) or m.depth.extent.value is None:
        return
    line = CACHE_LINE // bytes_of(right.buffer.dtype)
    row_blocks = max(m.row.extent.hint // block.most_rows, 1)
    share = -(-block.pitch // row_blocks)
    origin = substitute([right.offset], {m.column: ZERO, m.depth: m.depth.extent})[0]
    for ahead in range(0, share * DEPTH_UNROLL, line):
        writer.prefetch(
            right.buffer, origin + (block.top // block.most_rows * m.depth.extent + k) * share + ahead
        )
