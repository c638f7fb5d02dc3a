"""Results as tables and as JSON."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from rich import box
from rich.table import Table

from .. import WORKLOADS
from .results import EAGER, INDUCTOR, Row

FORMAT_VERSION = 1


def speedup(rows: Sequence[Row], engine: str, baseline: str) -> float | None:
    """The geometric mean over all rows; none if one failed, since the rest would flatter."""
    return _mean([_ratio(row.engines[baseline].seconds, row.engines[engine].seconds) for row in rows])


def memory_ratio(row: Row, engine: str) -> float | None:
    return _ratio(row.engines[engine].peak_bytes, row.engines[EAGER].peak_bytes)


def tables(rows: Sequence[Row]) -> Iterator[Table]:
    engines = list(rows[0].engines)
    throughput = _by_engine("Samples per second", rows, Row.samples_per_second, ",.2f")
    throughput.add_section()
    for baseline in _baselines(rows):
        means = (_cell(speedup(rows, engine, baseline), ".2f") for engine in engines)
        throughput.add_row(f"× {baseline}, geometric mean", "", *means)
    yield throughput

    memory = _by_engine("Peak memory over eager's", rows, memory_ratio, ".2f")
    memory.add_section()
    means = (_cell(_mean([memory_ratio(row, engine) for row in rows]), ".2f") for engine in engines)
    memory.add_row("geometric mean", "", *means)
    yield memory

    yield _by_engine("Seconds to compile", rows, lambda row, name: row.engines[name].compile_seconds, ".0f")
    if any(result.profile for row in rows for result in row.engines.values()):
        yield _shares(rows)


def as_json(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "rows": [
            asdict(row.job) | {"engines": {engine: _figures(row, engine) for engine in row.engines}}
            for row in rows
        ],
        "speedup_over": {
            baseline: {engine: speedup(rows, engine, baseline) for engine in rows[0].engines}
            for baseline in _baselines(rows)
        },
    }


def _figures(row: Row, engine: str) -> dict[str, Any]:
    result = row.engines[engine]
    return asdict(result) | {
        "samples_per_second": row.samples_per_second(engine),
        "compile_seconds": result.compile_seconds,
        "peak_bytes": result.peak_bytes,
        "memory_over_eager": memory_ratio(row, engine),
    }


def _shares(rows: Sequence[Row]) -> Table:
    table = _table(
        "Shares of the compiled graphs' time",
        "engine",
        "launches",
        "matmul, conv:\nours",
        "\nPyTorch",
        "the rest:\nours",
        "\nPyTorch",
        "ours, of\nthe rest",
        "graphs, of\nthe step",
    )
    for row in rows:
        for engine, result in row.engines.items():
            if p := result.profile:
                parts = (p.our_contractions, p.torch_contractions, p.our_others, p.torch_others)
                shares = [_ratio(part, sum(parts)) for part in parts]
                shares += [_ratio(p.our_others, p.our_others + p.torch_others), _ratio(sum(parts), p.step)]
                table.add_row(*_label(row), engine, str(p.launches), *(_cell(s, ".1%") for s in shares))
    return table


def _by_engine(
    title: str, rows: Sequence[Row], figure: Callable[[Row, str], float | None], form: str
) -> Table:
    table = _table(title, *rows[0].engines)
    for row in rows:
        cells = (
            "failed" if result.failure else _cell(figure(row, engine), form)
            for engine, result in row.engines.items()
        )
        table.add_row(*_label(row), *cells)
    return table


def _table(title: str, *headings: str) -> Table:
    table = Table("model", title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for heading in ("batch", *headings):
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _baselines(rows: Sequence[Row]) -> list[str]:
    return [name for name in (EAGER, INDUCTOR) if name in rows[0].engines]


def _label(row: Row) -> tuple[str, str]:
    return WORKLOADS[row.job.workload].title, str(row.job.samples)


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if len(known) == len(ratios) else None
