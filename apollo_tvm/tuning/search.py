"""The search over one kernel's candidates: what to measure next, and what has been measured."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from apollo_tvm.cost.model import SHORTLIST, CostModel
from apollo_tvm.cost.records import FEATURE_SET, Measured, Record, Verdict
from apollo_tvm.errors import MeasuringError
from apollo_tvm.mdh.canonical import form_of
from apollo_tvm.plan.choices import Choice, Site, choice_text
from apollo_tvm.targets.target import Target
from apollo_tvm.tuning.jobs import Builder, Job, Runnable
from apollo_tvm.tuning.timing import Outcome
from apollo_tvm.tuning.workers import Worker

BATCH, EXPLORED = 8, 3  # of which so many are drawn at random, so that the model learns where it is wrong
ROUNDS, CONFIRMING_ROUNDS = 5, 25
FINALISTS = 3
CLEAR_GAIN = 0.02


class Search:
    def __init__(self, site: Site, uses: int, source: str, target: Target, folder: Path, cold: bool) -> None:
        self.site, self.uses, self.default = site, uses, choice_text(site.default)
        self._source, self._cold, self._builder = source, cold, Builder(site, target, folder)
        self._target, self._prior = target, target.prior()
        self._candidates: dict[str, Choice] = {}
        self._ratios: dict[str, list[float]] = {}
        """Each choice's times over the default's; empty for one that failed or is being measured."""
        self.seconds = sum(self._prior.seconds([loop]) for loop in site.default)

    def __str__(self) -> str:
        stages = [stage.mdh for stage in self.site.stages]
        largest = max(stages, key=lambda mdh: mdh.iterations)
        shape = "×".join(str(axis.extent) for axis in largest.axes)
        return f"{form_of(largest).value} {shape}" + f" and {len(stages) - 1} more" * (len(stages) > 1)

    @property
    def tried(self) -> int:
        return len(self._ratios)

    @property
    def exhausted(self) -> bool:
        return bool(self._candidates) and self._candidates.keys() <= self._ratios.keys()

    def remember(self, records: Iterable[Record]) -> None:
        for r in records:
            if isinstance(r, Measured) and (r.kernel, r.hardware) == (self.site.key, self.site.hardware.key):
                if r.baseline == self.default and r.seconds and r.baseline_seconds:
                    self._ratios.setdefault(r.choice, []).append(r.seconds / r.baseline_seconds)
                    self.seconds = r.baseline_seconds
                elif r.failure:
                    self._ratios.setdefault(r.choice, [])

    def propose(self, cost: CostModel) -> list[str]:
        """The model's best of what is untried, and a few others."""
        candidates = self._all_candidates()
        untried = [text for text in candidates if text not in self._ratios and text != self.default]
        untried.sort(key=lambda text: sum(cost.seconds([loop]) for loop in candidates[text]))
        best, others = untried[: BATCH - EXPLORED], untried[BATCH - EXPLORED :]
        batch = best + random.Random(self.tried).sample(others, min(EXPLORED, len(others)))
        self._ratios |= {text: [] for text in (self.default, *batch) if text not in self._ratios}
        return batch

    def measure(self, texts: Sequence[str], worker: Worker, rounds: int = ROUNDS) -> list[Measured]:
        texts = [self.default, *texts]
        choices = [self._all_candidates()[text] for text in texts]
        built = self._builder.build(choices)
        if not isinstance(built[0], Runnable):
            raise MeasuringError(str(built[0]))
        distinct = list(dict.fromkeys(each for each in built if isinstance(each, Runnable)))
        timed = dict(
            zip(
                distinct,
                worker.measure(Job(distinct, self._builder.results, rounds, self._cold)),
                strict=True,
            )
        )
        outcomes = [timed[each] if isinstance(each, Runnable) else str(each) for each in built]
        records = [self._record(*each, outcomes[0]) for each in zip(texts, choices, outcomes, strict=True)]
        self.remember(records)
        return records

    def confirm(self, worker: Worker) -> list[Record]:
        """The best of many noisy times is too good, so the finalists are timed again beside the default."""
        ratios = {
            text: max(each) for text, each in self._ratios.items() if each and text in self._all_candidates()
        }
        finalists = [text for text in sorted(ratios, key=ratios.__getitem__) if ratios[text] < 1 - CLEAR_GAIN]
        records = self.measure(finalists[:FINALISTS], worker, CONFIRMING_ROUNDS) if finalists else []
        winner = min(records, key=lambda record: record.seconds or float("inf"), default=None)
        if winner is None or not winner.seconds or winner.seconds > self.seconds * (1 - CLEAR_GAIN):
            return [*records, self.verdict(self.default, self.seconds)]
        return [*records, self.verdict(winner.choice, winner.seconds)]

    def verdict(self, choice: str, seconds: float) -> Verdict:
        times = time.time(), _round(seconds), _round(self.seconds)
        return Verdict(self.site.key, self._target.key, choice, *times, rates=list(self._target.rates))

    def _all_candidates(self) -> dict[str, Choice]:
        if not self._candidates:
            loops = sorted(self.site.loops(self.site.stages), key=lambda loop: self._prior.seconds([loop]))
            tiles = list(dict.fromkeys(loop.stages for loop in loops))[:SHORTLIST]
            choices = [self.site.default, *((loop,) for loop in loops if loop.stages in tiles)]
            self._candidates = {
                choice_text(each): each for each in (*choices, *self.site.splits(self._prior))
            }
        return self._candidates

    def _record(self, text: str, choice: Choice, outcome: Outcome, baseline: Outcome) -> Measured:
        return Measured(
            kernel=self.site.key,
            hardware=self._target.key,
            choice=text,
            time=round(time.time(), 1),
            source=self._source,
            seconds=None if isinstance(outcome, str) else _round(outcome),
            baseline=self.default,
            baseline_seconds=None if isinstance(baseline, str) else _round(baseline),
            prior_seconds=[_round(self._prior.seconds([loop])) for loop in choice],
            features=[list(self._target.features(loop)) for loop in choice],
            feature_set=FEATURE_SET,
            rates=list(self._target.rates),
            failure=outcome if isinstance(outcome, str) else None,
        )


def _round(seconds: float) -> float:
    return float(f"{seconds:.4g}")
