"""Print measurements."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from rich import box
from rich.table import Table
from rich.text import Text

from apollo_tvm.bench.engines import LIMIT, OURS, OWN_INT8, PEERS, SORTED, Engine
from apollo_tvm.bench.measure import Measurement

Row = Mapping[str, Measurement]
ABOUT_STOCK = "Untuned, stock TVM has generic parallel and vectorised schedules."


def speedup(row: Row, engines: Iterable[Engine] = PEERS) -> float | None:
    """The fastest peer's time over ours."""
    peers = [seconds for peer in engines if peer.name in row and (seconds := row[peer.name].seconds)]
    ours = row[OURS].seconds
    return min(peers) / ours if peers and ours else None


def beside_stock(rows: Sequence[Row]) -> str:
    """What a reader of a figure beside stock TVM must also know."""
    if not (speedups := [ratio for row in rows if (ratio := speedup(row))]):
        return f"{ABOUT_STOCK} No peer, such as onnxruntime, was measured beside it."
    peers = ", ".join(peer.name for peer in PEERS if any(peer.name in row for row in rows))
    return (
        f"{ABOUT_STOCK} The fastest peer ({peers}) takes {statistics.geometric_mean(speedups):.2f}× our time."
    )


def model_table(row: Row) -> Table:
    table = _table("engine", "kernels", "compile s", "ms", "time / ours", "largest error")
    ours = row[OURS].seconds
    for name, result in row.items():
        table.add_row(
            name,
            str(result.kernels or ""),
            f"{result.compile_seconds:.1f}",
            _milliseconds(result),
            _ratio(result.seconds, ours),
            "" if result.error is None else f"{result.error:.1e}",
        )
    return table


def suite_table(rows: Mapping[str, Row]) -> Table:
    engines = list(dict.fromkeys(name for row in rows.values() for name in row))
    speedups: dict[str, Callable[[Row], float | None]] = {
        "peer / ours": speedup,
        "sorted / ours": partial(speedup, engines=SORTED.values()),
        "own int8 / ours": partial(speedup, engines=[OWN_INT8]),
    }
    ratios = {**speedups, "limit / ours": _share_of_limit}
    ratios = {heading: ratio for heading, ratio in ratios.items() if any(map(ratio, rows.values()))}
    table = _table("ms", "kernels", *engines, *ratios)
    for workload, row in rows.items():
        times = (_milliseconds(row[name]) if name in row else "" for name in engines)
        figures = (_ratio(ratio(row), 1) for ratio in ratios.values())
        table.add_row(Text(workload), str(row[OURS].kernels or ""), *times, *figures)
    known = ([x for row in rows.values() if (x := ratio(row))] for ratio in speedups.values())
    if means := [_ratio(statistics.geometric_mean(each), 1) for each in known if each]:
        table.add_section()
        table.add_row("geometric mean", "", *[""] * len(engines), *means)
    return table


def generation_table(rows: Mapping[str, Row]) -> Table:
    """Each other engine with its time over ours."""
    others = list(dict.fromkeys(name for row in rows.values() for name in row if name != OURS))
    table = _table("ms", OURS, *(heading for name in others for heading in (name, "/ ours")))
    for label, row in rows.items():
        cells = (
            (_milliseconds(row[name]), _ratio(row[name].seconds, row[OURS].seconds))
            if name in row
            else ("", "")
            for name in others
        )
        table.add_row(Text(label), _milliseconds(row[OURS]), *(cell for pair in cells for cell in pair))
    return table


def distance_table(rows: Mapping[str, Row]) -> Table:
    engines = list(dict.fromkeys(name for row in rows.values() for name in row))
    table = _table("error, relative to float32", *engines)
    for label, row in rows.items():
        errors = (row[name].error if name in row else None for name in engines)
        table.add_row(Text(label), *("" if error is None else f"{error:.2g}" for error in errors))
    return table


def _share_of_limit(row: Row) -> float | None:
    limit, ours = row[LIMIT].seconds if LIMIT in row else None, row[OURS].seconds
    return limit / ours if limit and ours else None


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", no_wrap=True)
    return table


def _milliseconds(result: Measurement) -> str:
    return (
        "failed"
        if result.seconds is None
        else f"{result.seconds * 1e3:.{3 if result.seconds < 0.01 else 1}f}"
    )


def _ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}" if numerator and denominator else ""
