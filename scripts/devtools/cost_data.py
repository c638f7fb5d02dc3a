"""Measure candidates for the cost model, and work their features out again after the roofline has changed."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import onnx
import tvm

from apollo_tvm.bench.hub import HUB_MODELS
from apollo_tvm.cost.records import FEATURE_SET, Measured, Record
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.measure.stopwatch import Stopwatch
from apollo_tvm.options import Options
from apollo_tvm.plan.choices import Choice, Site, choice_text
from apollo_tvm.plan.stages import Stage
from apollo_tvm.schedule.layout import Parameters
from apollo_tvm.targets import target_of
from apollo_tvm.targets.target import Target
from apollo_tvm.tuning.tuner import sites_of
from devtools.cost_corpus import corpus_graph
from devtools.zoo import ZOO
from devtools.zoo.routes import any_onnx_file

CORPUS = "corpus-"
ROUNDS = 7
SHORTEST, LONGEST = 1e-5, 0.03  # seconds, by the roofline
TILES, VARIED, SPLITS = 5, 3, 2
PLAUSIBLE = 1.6
L3_BYTES = 32 << 20  # of every machine so far; a log does not say


def measure(source: str, target: Target, seen: set[str]) -> Iterator[Measured]:
    """Each kernel's likely candidates, and each pair of kernels that the cost model keeps apart."""
    sites, stopwatch, prior = _sites(source, target), Stopwatch(target, cold=True), target.prior()
    for site in (*sites, *_kept_apart(sites)):
        if site.key in seen or not SHORTEST < sum(prior.seconds([loop]) for loop in site.default) < LONGEST:
            continue
        seen.add(site.key)
        choices = list(dict.fromkeys([site.default, *_candidates(site, target)]))
        built = {choice: each for choice, each in zip(choices, stopwatch.build(choices), strict=True) if each}
        if site.default in built:
            times = stopwatch.times(list(built.values()), ROUNDS, target.threads)
            usual = float(np.median(times[:, 0]))
            for choice, ratio in zip(built, np.median(times / times[:, :1], axis=0), strict=True):
                record = Measured(
                    site.key, target.key, choice_text(choice), round(time.time()),
                    _named(source, site.stages), _round(usual * ratio), choice_text(site.default),
                    _round(usual), [], [], 0, None,
                )  # fmt: skip
                yield _described(record, choice, target)


def refreshed(records: Sequence[Record]) -> list[Record]:
    """Those whose kernel cannot be found again stay as they are."""
    found = {}
    graphs: dict[tuple[str, str], list[Measured]] = {}
    for record in (each for each in records if isinstance(each, Measured)):
        graphs.setdefault((record.hardware, record.source.partition(":")[0]), []).append(record)
    for (_, source), measured in graphs.items():
        if source in HUB_MODELS or source in ZOO or source.startswith(CORPUS):
            sites = _sites(source, target := _target_of(measured[0]))
            by_key = {site.key: site for site in sites}
            for record in measured:
                numbers = list(map(int, record.source.partition(":")[2].split()))
                if record.kernel not in by_key and numbers and max(numbers) < len(sites[0].stitcher.stages):
                    site = replace(sites[0], stages=[sites[0].stitcher.stages[n] for n in numbers])
                    by_key[site.key] = site
                if record.kernel in by_key and (choice := by_key[record.kernel].find(record.choice)):
                    found[id(record)] = _described(record, choice, target)
    return [found.get(id(record), record) for record in records]


def _target_of(record: Record) -> Target:
    name, *pairs = record.hardware.split()
    facts = {key: int(value.removesuffix("K")) for key, value in (pair.split("=") for pair in pairs)}
    target = target_of(tvm.target.Target({"kind": "llvm", "mcpu": name}), Options(threads=facts["cores"]))
    target.hardware = replace(
        target.hardware, l1_bytes=facts["l1"] << 10, l2_bytes=facts["l2"] << 10, l3_bytes=L3_BYTES
    )
    return target.with_rates(record.rates)


def _sites(source: str, target: Target) -> list[Site]:
    graph: onnx.ModelProto | Path
    if source.startswith(CORPUS):
        graph = corpus_graph(int(source.removeprefix(CORPUS)))
    else:
        graph = HUB_MODELS[source].onnx_file() if source in HUB_MODELS else any_onnx_file(ZOO[source])
    return sites_of(to_relax(graph)[0], target, Options(measure=False))


def _kept_apart(sites: Sequence[Site]) -> Iterator[Site]:
    writers = {buffer: site for site in sites for buffer in site.outputs}
    for reader in sites:
        for (buffer, stage), why in reader.stitcher.refusals.items():
            if (
                why.code == "cost"
                and stage in reader.stages
                and (writer := writers.get(buffer, reader)) is not reader
            ):
                stages = [*writer.stages, *reader.stages]
                if writer.stages[-1].number < reader.stages[0].number and reader.stitcher.loops(stages):
                    yield replace(reader, stages=stages, default=(*writer.default, *reader.default))


def _candidates(site: Site, target: Target) -> Iterator[Choice]:
    """The roofline's own choice, and some at random among those that it finds plausible."""
    prior, random, loops = target.prior(), Random(site.key), site.loops(site.stages)
    seconds = {loop: prior.seconds([loop]) for loop in loops if loop.parameters == Parameters()}
    first, *others = sorted(seconds, key=seconds.__getitem__)
    others = [loop for n, loop in enumerate(others) if n < 2 or seconds[loop] < PLAUSIBLE * seconds[first]]
    if len(site.default) > 1:
        yield from ((loop,) for loop in (first, *others[:1]))
        return
    near = others[: 2 * TILES]
    tiles = [first, *random.sample(near, min(len(near), TILES - 2))]
    tiles += random.sample(others[len(near) :], min(len(others) - len(near), 1))
    plain = {tuple(target.features(tile)) for tile in tiles}
    varied = {
        tuple(target.features(loop)): loop
        for loop in reversed(loops)
        if any(loop.stages == t.stages for t in tiles[:2])
    }
    distinct, splits = [loop for key, loop in varied.items() if key not in plain], list(site.splits(prior))
    yield from ((loop,) for loop in (*tiles, *random.sample(distinct, min(len(distinct), VARIED))))
    yield from random.sample(splits, min(len(splits), SPLITS))


def _described(record: Measured, choice: Choice, target: Target) -> Measured:
    return replace(
        record,
        prior_seconds=[_round(target.prior().seconds([loop])) for loop in choice],
        features=[list(target.features(loop)) for loop in choice],
        feature_set=FEATURE_SET,
        rates=list(target.rates) if record.rates or not record.feature_set else [],
    )


def _named(source: str, stages: Sequence[Stage]) -> str:
    return f"{source}:{' '.join(str(stage.number) for stage in stages)}"


def _round(seconds: float) -> float:
    return float(f"{seconds:.4g}")
