"""What a stage's tile asks of a core's vector units, in slots: the time in which one FMA is issued."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from apollo_tvm.mdh.canonical import Form, form_of, memory_order, step
from apollo_tvm.mdh.contraction import Contraction, find_contraction, is_weight
from apollo_tvm.mdh.form import Mdh, Store
from apollo_tvm.schedule.layout import TiledStage, tile_extents
from apollo_tvm.schedule.tiles import tile_count
from apollo_tvm.targets.cpu.codegen.memory import WIDEST_STRIDE
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import blocking_of
from relay_passes.expr.index import ZERO, Axis
from relay_passes.expr.scalar import Load, Scalar, Weight, own_work
from relay_passes.expr.term import find, walk

STAGE = 60  # to enter a stage's loops
ROW, FOLDED_ROW = 6, 30  # to start a row, and to combine its lanes
REGISTER_TILE = 16  # to start one, and to wait for its last FMAs
RUN = 8  # for the divisions in a convolution's address
SCALING = 4  # of one register's sum over a block
FAR_STEP = 8  # of a left operand that is read in place across the depth, a cache line at a time
OPERATION, LOAD, STORE, SHUFFLES = 0.7, 0.7, 1.5, 5  # for one vector


@dataclass(frozen=True)
class Slots:
    multiplying: float = 0
    packing: float = 0
    sweeping: float = 0
    """All other work on vectors."""
    entering: float = 0
    """Loops, rows and register tiles."""

    def __add__(self, other: Slots) -> Slots:
        return Slots(*map(float.__add__, map(float, vars(self).values()), map(float, vars(other).values())))

    @property
    def total(self) -> float:
        return self.multiplying + self.packing + self.sweeping + self.entering


@lru_cache(maxsize=1024)
def stage_profile(mdh: Mdh) -> tuple[Contraction | None, Axis | None]:
    """The stage's roles if it is a contraction, and its vectorised axis."""
    reduces = form_of(mdh) in (Form.X_REDUCE, Form.Y_REDUCE, Form.ALL_REDUCE)
    order = memory_order(mdh) if reduces else mdh.kept
    return find_contraction(mdh), order[-1] if order else None


@lru_cache(maxsize=1 << 14)
def slots_of(stage: TiledStage, cpu: Cpu) -> Slots:
    extents, (roles, along) = tile_extents(stage), stage_profile(stage.mdh)
    if roles is not None:
        return _contraction(stage, roles, extents, cpu)
    run = max(extents[along], 1) if along else 1
    rows, results = math.prod(extents.values()) / run, math.prod(extents[axis] for axis in stage.mdh.kept)
    entering = STAGE + ROW * (rows if form_of(stage.mdh) is not Form.WINDOW else results / run)
    entering += FOLDED_ROW * results * (along in stage.mdh.reduced)
    return Slots(
        sweeping=rows * math.ceil(run / cpu.lanes) * _sweep(stage.mdh, along, cpu.lanes), entering=entering
    )


@lru_cache(maxsize=1024)
def _sweep(mdh: Mdh, along: Axis | None, lanes: int) -> float:
    if not mdh.reduced:
        return _vector([each.value for each in mdh.stores], mdh.stores, along, mdh.axes, lanes)
    values = [*mdh.folds, *(each.value for each in mdh.swept_stores)]
    return _vector(values, mdh.swept_stores, along, mdh.axes, lanes)


def _vector(
    values: Sequence[Scalar], stores: Sequence[Store], along: Axis | None, axes: Sequence[Axis], lanes: int
) -> float:
    def moving(access: Load | Store, usual: float) -> float:
        if along is None or along not in access.offset.varies_with:
            return 0
        if (stride := step(access.offset, along)) <= WIDEST_STRIDE and access.offset.stride(
            along
        ) is not None:
            return usual * stride
        in_blocks = isinstance(access, Load) and any(
            step(access.offset, a) == 1 for a in axes if a in access.offset.varies_with
        )
        return usual + SHUFFLES if in_blocks else 2 * usual * lanes

    accesses = sum(moving(each, LOAD) for each in find(values, Load)) + sum(
        moving(each, STORE) for each in stores
    )
    repeated = (term for term in walk(values) if along is None or along in term.varies_with)  # not hoisted
    return OPERATION * sum(map(own_work, repeated)) + accesses


def _contraction(stage: TiledStage, roles: Contraction, extents: Mapping[Axis, int], cpu: Cpu) -> Slots:
    mdh, blocking = stage.mdh, blocking_of(stage, roles, cpu)
    batch, rows, columns, depth = (
        math.prod(extents[axis] for axis in axes)
        for axes in (roles.batch, roles.rows, roles.columns, mdh.reduced)
    )
    lanes, passes = blocking.lanes, max(math.ceil(depth / blocking.depth), 1)
    left, right, epilogue = _operands(roles, lanes)
    dot = blocking.dot
    if dot.group > 1:  # a plain copy of narrow elements has as many more lanes
        left, right = (each / dot.group for each in (left, right))
    packing = rows * math.ceil(depth / lanes) * left * (blocking.left_run is None)
    vectors = math.ceil(columns / lanes)
    series = (
        min(stage.cuts[-1].count.hint, tile_count(stage.cuts).hint / cpu.cores) if blocking.keeps_right else 1
    )
    packing += depth * vectors * right * blocking.packs_right / max(series, 1)
    packing += (
        depth
        * vectors
        * (right - STORE / dot.group)
        * blocking.decodes_right
        * math.ceil(rows / blocking.rows)
    )
    if (
        len(roles.columns) > 1 and extents[roles.columns[-1]] % lanes
    ):  # a vector's lanes are stored one by one
        epilogue += 2 * STORE * lanes
    if _has_ragged_runs(stage, roles, extents):  # each lane divides to find its column
        packing += depth * vectors * 2 * LOAD * lanes * math.ceil(rows / blocking.rows)
    tiles = math.ceil(rows / blocking.rows) * math.ceil(columns / blocking.width)
    blocks = depth / blocking.block if blocking.block else 0
    runs = depth / blocking.left_run if blocking.left_run else 0
    packing += tiles * depth * FAR_STEP * blocking.left_is_across
    return Slots(
        multiplying=batch
        * rows
        * columns
        * depth
        / lanes
        / max(blocking.efficiency, 0.01)
        * dot.slots
        / dot.group,
        packing=batch * (packing + rows * blocks * FOLDED_ROW),
        sweeping=batch
        * rows
        * vectors
        * (epilogue + blocks * SCALING + (passes > 1) * passes * (LOAD + STORE)),
        entering=STAGE + batch * tiles * (passes * REGISTER_TILE + runs * RUN),
    )


def _has_ragged_runs(stage: TiledStage, roles: Contraction, extents: Mapping[Axis, int]) -> bool:
    """Whether a tile has several runs of columns, whose length is not the same in every tile."""
    return any(
        cut.axis.extent % cut.length is not ZERO and any(extents[outer] > 1 for outer in roles.columns[:at])
        for at, axis in enumerate(roles.columns)
        for cut in stage.cuts
        if cut.axis is axis and cut.length < axis.extent.interval[1]
    )


@lru_cache(maxsize=1024)
def _operands(roles: Contraction, lanes: int) -> tuple[float, float, float]:
    """For one vector: to pack the left operand, to pack the right one, and for the epilogue."""
    mdh, column = roles.mdh, roles.columns[-1]
    epilogue = mdh.substituted({mdh.folds[0]: mdh.folds[0].identity}).stores
    depth = min(
        mdh.reduced,
        key=lambda axis: min((step(each.offset, axis) for each in find([roles.left], Load)), default=0),
    )
    return (
        _vector([roles.left], (), depth, mdh.axes, lanes) + STORE,
        STORE
        + (
            OPERATION * _decoding(roles.right) + LOAD
            if is_weight(roles.right)
            else _vector([roles.right], (), column, mdh.axes, lanes)
        ),
        _vector([each.value for each in epilogue], epilogue, column, mdh.axes, lanes),
    )


def _decoding(weight: Scalar) -> int:
    """What follows from the position alone is a constant in an unrolled loop."""
    return sum(
        own_work(term) for term in walk([weight]) if any(isinstance(b, Weight) for b in term.varies_with)
    )
