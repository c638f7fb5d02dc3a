"""What is measured, and what comes of it."""

import statistics
from dataclasses import dataclass, field

from ..workload import Size

EAGER, INDUCTOR = "eager", "inductor"
LAYERS = {f"apollo-{layers}": layers for layers in range(4)}
ENGINES = (EAGER, INDUCTOR, *LAYERS)


@dataclass(frozen=True)
class Job:
    workload: str
    size: Size
    samples: int
    device: str
    dropout: bool
    library: str


@dataclass(frozen=True)
class WarmUp:
    """The first steps, which compile. All are on one batch, so the later losses depend on the update."""

    losses: tuple[float, ...]
    seconds: float


@dataclass(frozen=True)
class Turn:
    seconds: float
    peak_bytes: int | None


@dataclass(frozen=True)
class Profile:
    """Seconds of one step. A contraction is a matmul or a convolution, with whatever is fused to it."""

    step: float
    our_contractions: float
    torch_contractions: float
    our_others: float
    torch_others: float
    launches: int
    torch_operators: dict[str, float]


@dataclass
class Measurement:
    warm_up: WarmUp | None = None
    turns: list[Turn] = field(default_factory=list)
    profile: Profile | None = None
    failure: str | None = None

    @property
    def seconds(self) -> float | None:
        if self.failure or not self.turns:
            return None
        return statistics.median(turn.seconds for turn in self.turns)

    @property
    def peak_bytes(self) -> int | None:
        return max((turn.peak_bytes for turn in self.turns if turn.peak_bytes), default=None)

    @property
    def compile_seconds(self) -> float | None:
        """What the first steps took beyond ordinary ones."""
        if self.warm_up is None or self.seconds is None:
            return None
        return max(0.0, self.warm_up.seconds - len(self.warm_up.losses) * self.seconds)


@dataclass(frozen=True)
class Row:
    job: Job
    engines: dict[str, Measurement]

    def samples_per_second(self, engine: str) -> float | None:
        seconds = self.engines[engine].seconds
        return self.job.samples / seconds if seconds else None
