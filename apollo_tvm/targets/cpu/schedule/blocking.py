"""How a contraction's tile is cut for the registers and the caches, and which operands are copied first."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from apollo_tvm.mdh.canonical import step
from apollo_tvm.mdh.contraction import Contraction, Matrices, as_matrices, is_weight
from apollo_tvm.mdh.scaled import as_scaled, scaled_block
from apollo_tvm.plan.batches import takes_any_batch
from apollo_tvm.schedule.layout import TileBuffer, TiledStage, tile_extents
from apollo_tvm.schedule.packing import narrow_loads
from apollo_tvm.schedule.tiles import Cut
from apollo_tvm.targets.cpu.dots import Dot, fastest
from apollo_tvm.targets.cpu.hardware import Cpu
from relay_passes.expr.index import ONE, ZERO, Axis, Index, Quotient, as_index, product
from relay_passes.expr.ranges import recast
from relay_passes.expr.scalar import TRUE, Load, Scalar, bytes_of
from relay_passes.expr.term import find, substitute

MOST_ROWS = 12
SHARED_WIDTH = 16  # of the panels of a weight that several CPUs read
WIDEST_BLOCK = 512  # columns
DEEP = 256  # from here on a panel of weights is best used up alone, if the left operand stays cached
WIDEST_PITCH = 256  # elements between the rows of a right operand that is read in place
REUSED_ROWS = 48  # from here on a right operand is packed in any case, since a caller's array is misaligned
PAIRED_ROWS = 16  # from here on a float dot product gains more than interleaving its operand costs
DECODED_BLOCKS = 1  # of rows, up to which a narrow weight is widened in the registers
SHORTEST_RUN = 3  # of the depth, between two divisions in the address of a left operand
SHALLOW, SHORT_RUN, LONG_LINE = 160, 48, 28
FOLDING = 3  # slots to add one more lane into its column's sum
WAITING_ROWS = 2  # up to here a product waits for its weight
STREAMED_WIDTH = 32  # columns of a narrow weight for so few; a tile's first panel is not fetched ahead
BATCH_ROWS = 6
THIN = 8  # products for each result
# These decide the order of the additions, so they must not depend on the machine or the tile.
DEPTH, SCALED_DEPTH, STREAMED_DEPTH, FEW_ROWS = 512, 2048, 16, 6


@dataclass(frozen=True)
class Blocking:
    dot: Dot
    block: int
    """Points of the depth that share their scales, or 0 if the operands have none."""
    rows: int
    vectors: int
    """With `rows`, of the tile of registers."""
    lanes: int
    panels: int
    """That make a block of columns. A few rows go across a whole block before the next few."""
    depth: int
    """Reduced iterations between two passes over the rows."""
    left_run: int | None
    """Steps of the depth over which the left operand moves evenly: 0 for all, None if it is packed."""
    left_is_across: bool
    """Whether it is read in place although each step of the depth takes another cache line."""
    packs_right: bool
    decodes_right: bool
    """Whether a narrow weight is widened in the registers, anew for each few rows."""
    right_is_padded: bool
    """To whole vectors and groups, so that its narrow elements need no masks."""
    keeps_right: bool
    """Whether what is packed serves a core's next tiles too."""
    efficiency: float
    """The share of the peak rate that the register tiles can reach."""
    by_lines: bool = False
    """Whether a register tile keeps within one line of an image, so that its addresses need no divisions."""

    for_batches: bool = False
    """Whether a single row is the usual case, and not just what is left over."""

    @property
    def weight_type(self) -> str:
        """That of a packed weight, unless it is decoded from something narrower."""
        return "float32" if self.block else self.dot.right

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class Block:
    """Panels of `column.extent` columns each, from column `start` on."""

    start: Index
    panel: Axis
    column: Axis
    pitch: int
    """A panel's columns, filled up to whole vectors."""

    @property
    def position(self) -> Index:
        return self.start + self.panel.index * self.pitch + self.column.index

    @property
    def width(self) -> int:
        return int(self.panel.extent.interval[1]) * self.pitch


@lru_cache(maxsize=4096)
def blocking_of(stage: TiledStage, roles: Contraction, cpu: Cpu) -> Blocking:
    extents = tile_extents(stage)
    rows, columns = (math.prod(extents[axis] for axis in axes) for axes in (roles.rows, roles.columns))
    if takes_any_batch(roles):
        rows = min([BATCH_ROWS, *(cut.length for cut in stage.cuts if cut.axis in roles.rows)])
    shared_out = is_weight(roles.right) and any(cut.axis in roles.columns for cut in stage.cuts)
    blocking = _blocking(roles, max(rows, 1), max(columns, 1), cpu, shared_out)
    if suits_lines(roles) and not blocking.packs_right and (line := extents[roles.rows[-1]]) >= LONG_LINE:
        within = _blocking(roles, line, max(columns, 1), cpu, shared_out)
        return replace(within, by_lines=True)
    if not blocking.packs_right or not stage.cuts or stage.cuts[-1].count.hint < 2:
        return blocking
    sources = roles.right.varies_with
    same = stage.cuts[-1].axis not in sources and not any(isinstance(b, TileBuffer) for b in sources)
    alone = all(Cut(axis, 1) in stage.cuts for axis in roles.batch)
    size = columns * math.prod(extents[axis] for axis in stage.mdh.reduced) * bytes_of(blocking.dot.right)
    return replace(blocking, keeps_right=same and alone and size <= cpu.l2_bytes // 2)


def suits_lines(roles: Contraction) -> bool:
    """In a shallow sum, such as a network's first, finding each row's place takes as long as its products.

    So it does in a narrow group's, which is read in short runs.
    """
    run = roles.mdh.reduced[-1].extent.hint if roles.batch and len(roles.mdh.reduced) > 1 else math.inf
    is_shallow = product(axis.extent for axis in roles.mdh.reduced).hint <= SHALLOW or run <= SHORT_RUN
    return (
        is_shallow
        and is_weight(roles.right)
        and len(roles.rows) > 1
        and roles.rows[-1].extent.hint >= LONG_LINE
    )


@lru_cache(maxsize=4096)
def _blocking(roles: Contraction, rows: int, columns: int, cpu: Cpu, whole_panels: bool) -> Blocking:
    m, lanes, dot = _matrices(roles), lanes_for(roles, cpu), dot_for(roles, cpu)
    # So few products only fill the result, which is quickest a row or two at a time.
    most_rows = 2 if m.depth.extent.interval[1] <= THIN and columns >= 8 * lanes else rows
    height, vectors, efficiency = register_tile(min(rows, most_rows), columns, lanes, cpu, dot, whole_panels)
    block = scaled_block(along_left(roles))
    narrow = bool(block or narrow_loads(roles, dot.right))
    if narrow and rows <= WAITING_ROWS:
        vectors = min(vectors, max(STREAMED_WIDTH // lanes, 1))
    depth, width = SCALED_DEPTH if block else _pass_depth(m, dot), vectors * lanes
    panel_bytes = max(min(depth, m.depth.extent.hint), 1) * width * bytes_of(dot.right)
    most = max(min(cpu.l2_bytes // 4 // panel_bytes, WIDEST_BLOCK // width), 1)
    left_bytes = rows * m.depth.extent.hint * bytes_of(dot.left)
    if is_weight(m.right) and m.depth.extent.hint >= DEEP and left_bytes <= cpu.l2_bytes // 2:
        most = 1
    most = cpu.parameters.panels or most
    whole = max(columns // width, 1)
    pitch = _pitch(m.right, m.depth, m.column)
    near = pitch is not None and dot.group == 1 and (pitch <= WIDEST_PITCH or depth == STREAMED_DEPTH)
    left = recast(_multiplied(m.left, block), dot.left)
    across = isinstance(left, Load) and step(left.offset, m.depth) > WIDEST_PITCH // 4
    left_run = None if across and columns > 2 * width else _left_run(left, m.depth, depth, dot)
    left_run = None if block and left_run else left_run
    widened_once = narrow and rows > DECODED_BLOCKS * height
    return Blocking(
        dot=dot,
        block=block,
        rows=height,
        vectors=vectors,
        lanes=lanes,
        panels=math.ceil(whole / math.ceil(whole / most)),
        depth=depth,
        left_run=left_run,
        left_is_across=left_run is not None and across,
        packs_right=widened_once
        or (not is_weight(m.right) and (not near or (rows >= REUSED_ROWS and columns >= width))),
        decodes_right=narrow and not widened_once,
        right_is_padded=narrow or (is_weight(m.right) and dot.group > 1),
        keeps_right=False,
        efficiency=efficiency,
        for_batches=takes_any_batch(roles),
    )


@lru_cache(maxsize=1024)
def dot_for(roles: Contraction, cpu: Cpu) -> Dot:
    block = scaled_block(along_left(roles))
    operands = _multiplied(roles.left, block), _multiplied(roles.right, block)
    dots = (dot for dot in cpu.dots if dot.left != "bfloat16" or _suits_float_pairs(roles, cpu))
    dot = fastest(dots, cpu.lanes, *operands)
    if dot.left == "float32" and (group := _lanes_for_a_column(along_left(roles), cpu)) > 1:
        return replace(dot, group=group, in_lanes=True)
    return dot.for_blocks(block, *operands) if block else dot


def _lanes_for_a_column(roles: Contraction, cpu: Cpu) -> int:
    """Where the columns would leave many lanes empty, neighbouring points of the depth fill them."""
    columns, depth = (
        product(axis.extent for axis in axes).value for axes in (roles.columns, roles.mdh.reduced)
    )
    if not (columns and depth and roles.rows and isinstance(roles.right, Load) and is_weight(roles.right)):
        return 1
    inner, in_place = roles.mdh.reduced[-1], isinstance(roles.left, Load) and roles.left.guard is TRUE
    lies_apart = in_place and roles.left.offset.stride(inner) is not ONE  # type: ignore[attr-defined]
    if cpu.shares_weights or lies_apart or roles.right.buffer.dtype != "float32":
        return 1

    def slots(group: int) -> float:
        return math.ceil(columns * group / cpu.lanes) * (depth / group + FOLDING * (group - 1))

    groups = (n for n in (2, 4) if n < cpu.lanes and inner.extent % n is ZERO)
    return min((n for n in groups if slots(n) < 0.85 * slots(1)), key=slots, default=1)


def _suits_float_pairs(roles: Contraction, cpu: Cpu) -> bool:
    """An odd depth would be padded with a zero, which an infinity opposite it would make NaN."""
    rows, depth = (product(axis.extent for axis in axes) for axes in (roles.rows, roles.mdh.reduced))
    return (
        depth % 2 is ZERO and rows.hint >= PAIRED_ROWS and not (cpu.shares_weights and is_weight(roles.right))
    )


def _multiplied(operand: Scalar, block: int) -> Scalar:
    return scaled.levels if block and (scaled := as_scaled(operand)) else operand


def lanes_for(roles: Contraction, cpu: Cpu) -> int:
    """The columns in one vector."""
    dot = dot_for(roles, cpu)
    return cpu.lanes * 4 // bytes_of(roles.left.dtype) // (dot.group if dot.in_lanes else 1)


@lru_cache(maxsize=4096)
def register_tile(
    rows: int, columns: int, lanes: int, cpu: Cpu, dot: Dot, whole_panels: bool = False
) -> tuple[int, int, float]:
    """The best rows and vectors for a block of results, and the share of peak that they can reach.

    `whole_panels` prefers a width that divides the columns, since a packed weight is padded in every tile.
    """
    rows, vectors = max(rows, 1), max(-(-columns // lanes), 1)

    def slots(height: int, width: int) -> float:
        """An FMA takes one; so does a load, on other ports; eight in flight hide the latency."""
        return sum(
            n * m * (max(h * w, h + w, 8) + 0.25 * h + 0.5 * w)
            for h, n in even_parts(rows, height)
            for w, m in [(width, vectors // width), (vectors % width, int(vectors % width > 0))]
        )

    spare = max(dot.spare_registers, 1 if cpu.has_fma else 2)
    shapes = [
        (h, w) for h in range(1, MOST_ROWS + 1) for w in range(1, 9) if h * w + w + spare <= cpu.registers
    ]
    if cpu.shares_weights:
        shapes = [shape for shape in shapes if shape[1] * lanes % SHARED_WIDTH == 0]
    even = [shape for shape in shapes if whole_panels and columns % (shape[1] * lanes) == 0]
    if cpu.parameters.vectors and (
        dot.accumulates or cpu.registers > 16
    ):  # else the others are all too small
        shapes = [shape for shape in shapes if shape[1] == min(cpu.parameters.vectors, vectors)] or shapes
    height, width = min(shapes, key=lambda shape: slots(*shape))
    if (height, width) not in even:
        as_fast = [shape for shape in even if slots(*shape) <= slots(height, width)]
        height, width = min(as_fast, key=lambda shape: slots(*shape), default=(height, width))
    return height, width, min(1.15 * max(rows * columns / lanes, 1) / slots(height, width), 1)


def even_parts(total: int, most: int) -> list[tuple[int, int]]:
    """Lengths and their counts. A short last block would wait for the latency of its few FMAs."""
    count = max(-(-total // most), 1)
    short, longer = divmod(total, count)
    return [(length, n) for length, n in ((short + 1, longer), (short, count - longer)) if length and n]


@lru_cache(maxsize=1024)
def along_left(roles: Contraction) -> Contraction:
    """A weight is laid out to suit, so the depth runs as the other operand lies in memory."""
    if not is_weight(roles.right) or not (loads := find([roles.left], Load)):
        return roles
    left = max(loads, key=lambda each: len(each.offset.varies_with.intersection(roles.mdh.reduced)))
    reduced = sorted(roles.mdh.reduced, key=lambda axis: -step(left.offset, axis))
    return replace(roles, mdh=replace(roles.mdh, reduced=tuple(reduced)))


@lru_cache(maxsize=1024)
def _matrices(roles: Contraction) -> Matrices:
    roles = along_left(roles)
    return as_matrices(roles.mdh, roles)


def _pass_depth(m: Matrices, dot: Dot) -> int:
    """A few rows use a right operand once, so it is streamed where it lies, a few of its rows at a time."""
    if dot.group > 1:
        return DEPTH * dot.group
    pitch = _pitch(m.right, m.depth, m.column) or 0
    if m.row.extent.interval[1] <= FEW_ROWS and pitch > WIDEST_PITCH and not is_weight(m.right):
        return STREAMED_DEPTH
    if (depth := m.depth.extent.value or 0) <= DEPTH:
        return DEPTH
    return next((length for length in range(DEPTH, DEPTH // 2 - 1, -16) if depth % length == 0), DEPTH)


def _pitch(right: Scalar, depth: Axis, column: Axis) -> int | None:
    """Between the rows of an operand that could be read in place."""
    if not isinstance(right, Load) or right.guard is not TRUE or right.offset.stride(column) is not ONE:
        return None
    stride = right.offset.stride(depth)
    return None if stride is None else abs(stride.hint)


@lru_cache(maxsize=1024)
def _left_run(left: Scalar, depth: Axis, length: int, dot: Dot) -> int | None:
    """A group of the depth must lie together."""
    group = dot.group
    if not isinstance(left, Load) or left.guard is not TRUE or left.buffer.dtype != dot.left:
        return None
    if group > 1 and depth.extent % group is not ZERO:
        return None
    if (stride := left.offset.stride(depth)) is not None:
        return 0 if group == 1 or stride is ONE else None
    total = depth.extent.value or 1
    divisors = (q.denominator.value or 1 for q in find([left.offset], Quotient) if depth in q.varies_with)
    run = math.gcd(total, length if total > length else 0, *divisors)
    turn, within = Axis("turn", depth.extent), Axis("within", as_index(run))
    (offset,) = substitute([left.offset], {depth: turn.index * run + within.index})
    stride = offset.stride(within)
    together = group == 1 or (stride is ONE and run % group == 0)
    return run if run >= SHORTEST_RUN and stride is not None and together else None
