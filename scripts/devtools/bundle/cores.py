"""Time our CPU kernels from one core to all, since a GPU's machine has more than most."""

from __future__ import annotations

import statistics
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import apollo_tvm
from apollo_tvm.runtime.threads import core_count
from devtools.bundle.rows import ROWS

FOLDER, CALLS = "cores", 15


def seconds_by_cores(folder: Path) -> dict[str, dict[int, float]]:
    """For each saved row, the median time of a call on 1, 2, 4 and so on up to all cores."""
    times: dict[str, dict[int, float]] = {}
    for path in sorted((folder / FOLDER).glob("*.apollo")):
        workload, first = ROWS[path.stem](), None
        apollo_tvm.load(path)  # a file brings the runtime that counts the cores
        for count in sorted({*(1 << n for n in range(core_count().bit_length())), core_count()}):
            call = partial(apollo_tvm.load(path, threads=count), **workload.inputs)
            first = call() if first is None else first
            np.testing.assert_array_equal(call(), first, "results must not depend on the threads")
            times.setdefault(path.stem, {})[count] = statistics.median(
                timeit.repeat(call, repeat=CALLS, number=1)
            )
    return times
