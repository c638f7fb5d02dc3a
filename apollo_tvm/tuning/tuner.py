"""Spend a budget of time on a model's kernels, in proportion to the time that they take."""

from __future__ import annotations

import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tvm

from apollo_tvm.compiler.passes import fuse
from apollo_tvm.compiler.planner import Hooks
from apollo_tvm.cost.records import Record, Verdict, append, prepare_for_appending, read_logs
from apollo_tvm.errors import MeasuringError
from apollo_tvm.measure.stopwatch import has_cold_weights
from apollo_tvm.options import Options
from apollo_tvm.plan.choices import Site
from apollo_tvm.targets.target import Target
from apollo_tvm.tuning.search import Search
from apollo_tvm.tuning.workers import Worker

CONFIRMING_SECONDS = 1.0  # set aside for each kernel that has been tried


@dataclass(frozen=True)
class Outcome:
    kernel: str
    uses: int
    tried: int
    verdict: Verdict


def sites_of(module: tvm.IRModule, target: Target, options: Options) -> list[Site]:
    sites: list[Site] = []
    fuse(module, target, options, Hooks(sites.append))
    return sites


class Tuner:
    """Every measurement is in the log as soon as it is made, so a later run goes on from there."""

    def __init__(self, sites: Sequence[Site], source: str, target: Target, log: Path) -> None:
        rates = (site.hardware.rates for site in sites)  # a small block is planned with typical ones
        target = target.with_rates(next((each for each in rates if each != target.rates), target.rates))
        self._target, self._log = target, log
        self._records = read_logs(log) if log.exists() else []
        prepare_for_appending(log)
        self._folder = tempfile.TemporaryDirectory(prefix="apollo-tune-")
        self._lock = threading.Lock()
        self._stopping = False
        self.skipped: list[str] = []
        """Kernels whose default could not be measured, each with the reason."""
        self._cost = target.cost_model()
        cold = has_cold_weights(sites)
        uses, distinct = Counter(site.key for site in sites), {site.key: site for site in sites}
        self._searches = [
            Search(site, uses[key], source, target, Path(self._folder.name), cold)
            for key, site in distinct.items()
        ]
        for search in self._searches:
            search.remember(self._records)

    def run(self, workers: Sequence[Worker], deadline: float, report: Callable[[str], None]) -> list[Outcome]:
        with self._folder, ThreadPoolExecutor(len(workers)) as pool:
            try:
                self._refit()
                for each in [pool.submit(self._explore, worker, deadline, report) for worker in workers]:
                    each.result()
                outcomes = [
                    self._conclude(search, workers[0], report) for search in self._searches if search.tried
                ]
                if self.skipped and not any(outcomes):
                    raise MeasuringError(f"nothing could be measured: {self.skipped[0]}")
                return list(filter(None, outcomes))
            finally:
                self._stopping = True
                for worker in workers:
                    worker.close()

    def revoke(self) -> None:
        """Go back to the defaults."""
        self._write(
            [search.verdict(search.default, search.seconds) for search in self._searches if search.tried]
        )

    def _explore(self, worker: Worker, deadline: float, report: Callable[[str], None]) -> None:
        last = 0.0
        while not self._stopping:
            with self._lock:
                tried = [search for search in self._searches if search.tried]
                unfinished = [search for search in self._searches if not search.exhausted]
                late = time.monotonic() + last + CONFIRMING_SECONDS * len(tried) > deadline
                if not unfinished or (late and tried):
                    return
                search = max(unfinished, key=lambda each: each.uses * each.seconds / (each.tried + 16))
                batch = search.propose(self._cost)
            report(f"{search}: {search.tried} candidates")
            start = time.monotonic()
            try:
                records = search.measure(batch, worker)
            except MeasuringError as error:
                self._skip(search, error)
                continue
            last = time.monotonic() - start
            with self._lock:
                self._write(records)
                self._refit()

    def _conclude(self, search: Search, worker: Worker, report: Callable[[str], None]) -> Outcome | None:
        report(f"{search}: timing the best beside the default")
        try:
            self._write(records := search.confirm(worker))
        except MeasuringError as error:
            self._skip(search, error)
            return None
        assert isinstance(records[-1], Verdict)
        return Outcome(str(search), search.uses, search.tried, records[-1])

    def _skip(self, search: Search, error: MeasuringError) -> None:
        with self._lock:
            self._searches = [other for other in self._searches if other is not search]
            self.skipped.append(f"{search}: {error}")

    def _write(self, records: Sequence[Record]) -> None:
        append(self._log, records)
        self._records += records

    def _refit(self) -> None:
        keys = {search.site.key for search in self._searches}
        own = (r for r in self._records if r.hardware == self._target.key and r.kernel in keys)
        self._cost = self._target.cost_model_after(own)
