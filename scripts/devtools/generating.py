"""Time `transformers`' `generate` with a static cache, an update of one row, and a process's first answer."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

DECODERS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
BERT = "google-bert/bert-base-uncased"
BACKENDS = ("inductor", "apollo")
PROMPT, STEPS, ROUNDS = 32, 32, 3


class Generated(NamedTuple):
    tokens: Any
    step_seconds: float
    first_step_end: float


def _loaded(repository: str, loader: str = "AutoModelForCausalLM") -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, loader).from_pretrained(repository, dtype=torch.float32)


def _generator(model: Any, backend: str | None, capacity: int | None) -> Callable[[], Generated]:
    """Only steps are compiled, as in `transformers`."""
    eager = partial(type(model).forward, model)
    step, ticks = torch.compile(eager, backend=backend, dynamic=False) if backend else eager, []
    cache = {"cache_implementation": "static", "max_cache_len": capacity} if capacity else {}

    def forward(input_ids: Any, attention_mask: Any = None, position_ids: Any = None, **rest: Any) -> Any:
        ticks.append(time.perf_counter())
        run = step if input_ids.shape[1] == 1 else eager
        return run(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, **rest)

    def generate() -> Generated:
        model.forward, ids = forward, torch.arange(1000, 1000 + PROMPT)[None]
        tokens = model.generate(ids, **cache, max_new_tokens=STEPS, min_new_tokens=STEPS, do_sample=False)
        return Generated(tokens, (ticks[-1] - ticks[1 - STEPS]) / (STEPS - 2), ticks[2 - STEPS])

    return generate


def _steps(name: str, capacity: int) -> None:
    torch.compiler.reset()
    model = _loaded(DECODERS[name])
    runs = {"eager, growing cache": _generator(model, None, None)}
    runs |= {backend or "eager": _generator(model, backend, capacity) for backend in (None, *BACKENDS)}
    tokens = {label: run().tokens for label, run in runs.items()}
    rounds = [{label: run().step_seconds for label, run in runs.items()} for _ in range(ROUNDS)]
    took = {label: statistics.median(each[label] for each in rounds) for label in runs}
    gain, same = (
        min(took["eager"], took["inductor"]) / took["apollo"],
        "the same" if tokens["apollo"].equal(tokens["eager"]) else "OTHER",
    )
    times = ", ".join(f"{label} {seconds * 1e3:.1f}" for label, seconds in took.items())
    print(f"{name}, cache of {capacity}, ms a token: {times}; {gain:.2f}×, {same} tokens")


def _row() -> None:
    def write(buffer: Any, x: Any, at: Any) -> None:
        buffer.index_copy_(0, at, x * 2)

    for rows in (128, 65536):
        given = torch.zeros(rows, 1024), torch.ones(1, 1024), torch.tensor([5])
        call = partial(torch.compile(write, backend="apollo", dynamic=False), *given)
        print(f"one row of {rows}: {min(timeit.repeat(call, number=200, repeat=5)) / 200 * 1e6:.0f} µs")


def _first(job: str, backend: str) -> float:
    """From the loaded model to its first result."""
    model = _loaded(BERT, "AutoModelForMaskedLM").train() if job == "bert" else _loaded(DECODERS[job])
    start, ids = time.perf_counter(), torch.arange(1000, 1256).view(2, 128)
    if job == "bert":
        torch.compile(model, backend=backend)(ids, labels=ids).loss.backward()
        return time.perf_counter() - start
    return _generator(model, backend, 128)().first_step_end - start


def _start(job: str) -> None:
    def in_new_process(backend: str) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            return fresh.submit(_first, job, backend).result()

    rounds = [{backend: in_new_process(backend) for backend in BACKENDS} for _ in range(ROUNDS)]
    times = ", ".join(f"{backend} {min(each[backend] for each in rounds[1:]):.1f}" for backend in BACKENDS)
    print(f"{job}, seconds to the first result in a warm process: {times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=list(DECODERS), default=list(DECODERS))
    parser.add_argument("--caches", nargs="+", type=int, default=[128, 4096])
    parser.add_argument("--starts", nargs="*", choices=[*DECODERS, "bert"], default=["smollm2", "bert"])
    given = parser.parse_args()
    _row()
    for name, capacity in ((name, capacity) for name in given.models for capacity in given.caches):
        _steps(name, capacity)
    for job in given.starts:
        _start(job)
