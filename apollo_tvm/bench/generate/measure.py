"""Time a prompt and the steps after it. The engines take turns, and are fed the same tokens."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from apollo_tvm.bench.engines import LIMIT, OURS
from apollo_tvm.bench.generate import faster_whisper, llama
from apollo_tvm.bench.generate.conversations import OnnxRuntime, Ours
from apollo_tvm.bench.generate.files import Decoder, bytes_multiplied
from apollo_tvm.bench.limit import limit_kernel
from apollo_tvm.bench.measure import Measurement, distance
from apollo_tvm.targets.cpu.target import CpuTarget

STEPS = 32
PAUSE_SECONDS = 0.3  # until an idle pool has stopped spinning
FARTHEST = {"fp32": 1e-4, "int8": 0.1, "int4": 0.1}  # both round activations to bytes, but not alike
PEER, LLAMA, FASTER_WHISPER = "onnxruntime", "llama.cpp", "faster-whisper"
Row = dict[str, Measurement]


@dataclass
class Context:
    length: int
    prompt: Row = field(default_factory=dict)
    step: Row = field(default_factory=dict)

    def add(self, engine: str, prompt: float | None, step: float) -> None:
        for row, seconds in ((self.prompt, prompt), (self.step, step)):
            if seconds is not None:
                row.setdefault(engine, Measurement()).rounds.append(seconds)


def measure(decoder: Decoder, rounds: int) -> Iterator[Context]:
    ours, weights = Ours(decoder), bytes_multiplied(decoder.file())
    engines: dict[str, Ours | OnnxRuntime] = {OURS: ours, PEER: OnnxRuntime(decoder)}
    for length in decoder.contexts:
        context = Context(length)
        tokens = np.random.default_rng(0).integers(1000, 30000, (1, length + STEPS))
        error = distance(*(_converse(engine, tokens)[2] for engine in engines.values()))
        kept = sum(each.nbytes for each in ours.state.tensors().values())
        stream = limit_kernel(weights + kept, 0, 0, CpuTarget.spec_of(None))
        for _ in range(rounds):
            for name, engine in engines.items():
                context.add(name, *_converse(engine, tokens)[:2])
            if decoder.gguf_type and llama.is_installed():
                context.add(LLAMA, *llama.seconds(decoder, length, STEPS))
            if decoder.hears and faster_whisper.is_installed():
                context.add(FASTER_WHISPER, *faster_whisper.seconds(decoder, STEPS))
                time.sleep(PAUSE_SECONDS)
            context.add(LIMIT, None, statistics.median(timeit.repeat(stream, number=1, repeat=STEPS // 2)))
        for row in (context.prompt, context.step):
            row[OURS].error = error
            if not error <= FARTHEST[decoder.precision]:
                row[OURS].failure = f"{error:.2g} from ONNX Runtime's scores"
        yield context


def _converse(engine: Ours | OnnxRuntime, tokens: np.ndarray) -> tuple[float, float, list[np.ndarray]]:
    """The seconds of the prompt and of a step, and all the scores."""
    length, start = tokens.shape[1] - STEPS, time.perf_counter()
    say = engine.start()
    scores, heard = [say(tokens[:, :length].copy(), 0).copy()], time.perf_counter()
    scores += [say(tokens[:, at : at + 1].copy(), at).copy() for at in range(length, length + STEPS)]
    end = time.perf_counter()
    time.sleep(PAUSE_SECONDS)
    return heard - start, (end - heard) / STEPS, scores
