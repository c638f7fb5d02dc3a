"""All that the planner asks about the machine. Every target answers it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.split import SplitRule
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.schedule.layout import Parameters, TiledStage, TileGroup
from apollo_tvm.schedule.stream import StreamShape


class Hardware(Protocol):
    @property
    def key(self) -> str:
        """What a measurement holds for."""

    @property
    def rates(self) -> Sequence[float]:
        """The speeds that the cost model was given."""

    @property
    def tile_bytes(self) -> int:
        """The most that a stitched tile may keep live."""

    @property
    def repeats_halos(self) -> bool:
        """Whether its schedules can write tiles that overlap."""

    @property
    def split_rule(self) -> SplitRule:
        """When a reduction is taken in two steps."""

    def stream_shape(self, stream: Streamed) -> StreamShape | None:
        """None if whole rows of scores cost less."""

    def tilings_alone(self, mdh: Mdh, every: bool) -> Iterable[TiledStage]:
        """The ways to cut a stage that shares its loop with no other. `every` adds the unlikely ones."""

    def allows(self, stage: TiledStage) -> bool:
        """Whether a stage may be cut so for the sake of others."""

    def parameter_choices(self, group: TileGroup) -> Iterable[Parameters]:
        """What a tuner may vary, beside the tile."""

    def tile_threads(self, group: TileGroup) -> int:
        """How many threads compute one tile. Loops share a launch only if they agree."""
