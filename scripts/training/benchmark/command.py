"""Print the paper's table of training throughput for this machine."""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import get_args

import torch
from rich.console import Console

from .. import WORKLOADS
from ..workload import Size
from . import report
from .measure import measure
from .results import ENGINES, Job, Row

CACHE_VARIABLES = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
WIDTH = 120


def main() -> int:
    options = _options()
    rows: list[Row] = []
    for name in options.workloads:
        for samples in options.batch or WORKLOADS[name].batch_sizes[options.size]:
            job = Job(name, options.size, samples, options.device, options.dropout, options.library)
            announce = partial(print, f"{name}, batch {samples}:", file=sys.stderr)
            with tempfile.TemporaryDirectory() as empty:
                if options.cold:
                    os.environ.update(dict.fromkeys(CACHE_VARIABLES, empty))
                rows.append(measure(job, options.engines, options.rounds, options.seconds, announce))
            if options.json:
                options.json.write_text(json.dumps(report.as_json(rows), indent=1) + "\n")
    console = Console(width=WIDTH, markup=False, highlight=False)
    console.print(*report.tables(rows))
    if not options.cold:
        console.print("The compilers used their caches; --cold times them from nothing.")
    failures = [
        f"{row.job.workload}, batch {row.job.samples}, {engine}: {result.failure}"
        for row in rows
        for engine, result in row.engines.items()
        if result.failure
    ]
    for failure in failures:
        print("failed:", failure, file=sys.stderr)
    return 1 if failures else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="eager, the reference, always runs")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--size", choices=get_args(Size), help="default: the device's")
    add("--batch", nargs="+", type=_positive, help="batch sizes, instead of those of the size")
    add("--rounds", type=_positive, default=3)
    add("--seconds", type=float, default=1.0, help="of each engine's turn, which is at least one step")
    add("--library", choices=("measured", "never", "always"), default="measured", help="Apollo's option")
    add("--no-dropout", dest="dropout", action="store_false", help="makes the check of the losses tight")
    add("--cold", action="store_true", help="start each workload with empty compiler caches")
    add("--json", type=Path, metavar="FILE", help="rewritten after each workload")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")
    options.size = options.size or ("gpu" if options.device == "cuda" else "cpu")
    return options


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
