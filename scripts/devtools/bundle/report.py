"""A bundle's measurements, as JSON and as a table."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from devtools.bundle.manifest import LAYERS, OURS, STOCK
from devtools.bundle.rows import LARGE, OPEN, PRODUCTS

FORMAT_VERSION = 1
PEERS = ("inductor", "xla")
ENGINES = (*LAYERS, STOCK, "eager", *PEERS)


@dataclass
class Result:
    seconds: float | None = None
    """On the device. None after a failure."""
    method: str | None = None
    call_seconds: float | None = None
    """With Python's share."""
    error: float | None = None
    """The largest, as a share of the largest expected value."""
    kernels: int | None = None
    bytes_moved: int | None = None
    """Each input, weight and result, once."""
    failure: str | None = None


Row = dict[str, Result]


@dataclass
class Report:
    machine: dict[str, str]
    copy_bytes_per_second: float
    rows: dict[str, Row] = field(default_factory=dict)
    not_reached: list[str] = field(default_factory=list)
    checks: dict[str, str | None] = field(default_factory=dict)
    """Why each failed, or None."""
    cpu_seconds: dict[str, dict[int, float]] = field(default_factory=dict)
    """By the number of cores."""

    @property
    def ours_failed(self) -> bool:
        ours = (row[engine] for row in self.rows.values() for engine in LAYERS if engine in row)
        return any(self.checks.values()) or any(each.failure for each in ours)

    def write(self, path: Path) -> None:
        means = {group: _means(rows) for group, rows in self._groups().items()}
        data = {"version": FORMAT_VERSION, **asdict(self), "geometric_means": means}
        path.write_text(json.dumps(data, indent=1), encoding="utf-8")

    def table(self) -> str:
        engines = list(dict.fromkeys(engine for row in self.rows.values() for engine in row))
        lines = [["microseconds", *engines, "stock/ours", "peer/ours", "of copy"]]
        for name, row in self.rows.items():
            times = [f"{s * 1e6:.1f}" if (s := row[engine].seconds) else "failed" for engine in engines]
            ratios = [_ratio(_speedup(row, others)) for others in ([STOCK], PEERS)]
            lines.append([name, *times, *ratios, self._share_of_copy(row) if name in LARGE else ""])
        for group, rows in self._groups().items():
            means = [_ratio(mean) for mean in _means(rows).values()]
            lines.append([f"geometric mean, {group}", *[""] * len(engines), *means, ""])
        first = max(len(line[0]) for line in lines)
        text = [
            (line[0].ljust(first) + "".join(f"{cell:>11}" for cell in line[1:])).rstrip() for line in lines
        ]
        cores = [
            f"{name} on the CPU, ms by cores: " + ", ".join(f"{n}: {s * 1e3:.3g}" for n, s in times.items())
            for name, times in self.cpu_seconds.items()
        ]
        return "\n".join([*self._problems(), *text, *cores, self._footer()])

    def _groups(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for name, row in self.rows.items():
            group = "large" if name in LARGE else "open" if name in OPEN else "sub-graphs"
            groups.setdefault(name if name in PRODUCTS else group, []).append(row)
        return groups

    def _share_of_copy(self, row: Row) -> str:
        ours = row.get(OURS, Result())
        if not (ours.seconds and ours.bytes_moved):
            return ""
        return f"{ours.bytes_moved / ours.seconds / self.copy_bytes_per_second:.0%}"

    def _problems(self) -> list[str]:
        results = ((name, engine, each) for name, row in self.rows.items() for engine, each in row.items())
        lines = [
            f"{engine} failed on {name}: {each.failure}" for name, engine, each in results if each.failure
        ]
        lines += (f"the check {name} failed: {why}" for name, why in self.checks.items() if why)
        return lines + [f"out of time before {', '.join(self.not_reached)}"] * bool(self.not_reached)

    def _footer(self) -> str:
        copy = f"a copy moves {self.copy_bytes_per_second / 1e9:.0f} GB/s"
        passed = f"{list(self.checks.values()).count(None)} checks passed"
        return f"{self.machine['device']}; {copy}; {passed}; the peer is the faster of {' and '.join(PEERS)}"


def _speedup(row: Row, others: Sequence[str]) -> float | None:
    times = [seconds for engine in others if engine in row and (seconds := row[engine].seconds)]
    ours = row.get(OURS, Result()).seconds
    return min(times) / ours if times and ours else None


def _means(rows: Sequence[Row]) -> dict[str, float | None]:
    """Over the rows where both sides ran."""

    def mean(others: Sequence[str]) -> float | None:
        speedups = [speedup for row in rows if (speedup := _speedup(row, others))]
        return statistics.geometric_mean(speedups) if speedups else None

    return {"over_stock": mean([STOCK]), "over_fastest_peer": mean(PEERS)}


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
