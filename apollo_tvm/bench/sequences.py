"""Long attention, a recurrent network and two published speech models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from apollo_tvm.bench.engines import Job, Written, reference_outputs
from apollo_tvm.bench.hub import Arrays, downloaded
from apollo_tvm.bench.tracing import Graph, Value, trace

Case = Callable[[Path], tuple[Job, Sequence[np.ndarray]]]
"""Takes a file that it may write, and gives the job and the expected results."""

HEADS, DEPTH = 4, 64
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
PHONEMES = [
    0,
    50,
    83,
    54,
    156,
    57,
    135,
    16,
    65,
    156,
    87,
    158,
    54,
    46,
    3,
    16,
    81,
    102,
    61,
    16,
    62,
    156,
    86,
    61,
    4,
    0,
]


@dataclass(frozen=True)
class Attention(Written):
    """Spelled out in ONNX, and in PyTorch a call of its flash attention."""

    length: int
    is_causal: bool
    has_bias: bool = False

    def __call__(self, path: Path) -> tuple[Job, Sequence[np.ndarray]]:
        generator = np.random.default_rng(0)
        inputs = {n: generator.standard_normal((1, HEADS, self.length, DEPTH), np.float32) for n in "qkv"}
        onnx.save(trace(self._spelled, inputs), path)
        return Job(path, inputs, self), self.reference(inputs)

    def _spelled(self, graph: Graph, q: Value, k: Value, v: Value) -> list[Value]:
        f = graph.functions()
        places = graph.apply("Range", *(graph.constant(np.int64(n)) for n in (0, self.length, 1)))
        ahead = places - places.reshape((-1, 1))
        scores = q @ f.transpose(k, (0, 1, 3, 2)) * DEPTH**-0.5
        if self.has_bias:
            scores += graph.apply("Cast", ahead, to=onnx.TensorProto.FLOAT) * graph.constant(_slopes())
        if self.is_causal:
            scores = graph.apply(
                "Where", graph.apply("Greater", ahead, graph.constant(np.int64(0))), -np.inf, scores
            )
        return [f.softmax(scores) @ v]

    def module(self) -> Callable[..., Any]:
        import torch

        attend = torch.nn.functional.scaled_dot_product_attention
        if not self.has_bias:
            return partial(attend, is_causal=self.is_causal)
        ahead = torch.arange(self.length) - torch.arange(self.length)[:, None]
        bias = (ahead * torch.from_numpy(_slopes())).masked_fill(ahead > 0, -np.inf)[
            None
        ]  # made once, untimed
        return lambda q, k, v: attend(q, k, v, bias.to(q.dtype))

    def reference(self, inputs: Arrays) -> list[np.ndarray]:
        import torch

        return [self.module()(*(torch.tensor(each, dtype=torch.float64) for each in inputs.values())).numpy()]


def _slopes() -> np.ndarray:
    return np.geomspace(2 ** (-8 / HEADS), 2**-8, HEADS, dtype=np.float32).reshape(-1, 1, 1)


def _lstm(path: Path, steps: int = 200, width: int = 256) -> tuple[Job, Sequence[np.ndarray]]:
    """Two bidirectional layers."""
    generator = np.random.default_rng(0)

    def layers(graph: Graph, x: Value) -> list[Value]:
        for depth in (width, 2 * width):
            shapes = (2, 4 * width, depth), (2, 4 * width, width), (2, 8 * width)
            weights = (graph.constant(generator.standard_normal(s, np.float32) / 16) for s in shapes)
            both = graph.apply("LSTM", x, *weights, hidden_size=width, direction="bidirectional")
            x = graph.functions().transpose(both, (0, 2, 1, 3)).reshape((-1, 1, 2 * width))
        return [x]

    inputs = {"x": generator.standard_normal((steps, 1, width), np.float32)}
    model = trace(layers, inputs)
    del model.graph.value_info[:]
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.shape.dim[0].dim_param = "steps"
    onnx.save(model, path)
    job = Job(path, inputs, keep_open=True)
    return job, reference_outputs(job)


def _piper(_: Path) -> tuple[Job, Sequence[np.ndarray]]:
    inputs = {
        "input": np.random.default_rng(0).integers(3, 120, (1, 60)),
        "input_lengths": np.array([60]),
        "scales": np.array([0, 1, 0], np.float32),  # no noise
    }
    job = Job(downloaded(*PIPER), inputs, keep_open=True)
    return job, reference_outputs(job)


def _kokoro(path: Path) -> tuple[Job, Sequence[np.ndarray]]:
    """It takes the phase of bins that hold only rounding errors, so no two engines give one waveform.

    That phase is computed here, and then replaced by zeros.
    """
    import onnxruntime

    model = onnx.load(downloaded(*KOKORO))
    nodes = model.graph.node
    at, join = next((n, node) for n, node in enumerate(nodes) if node.name.endswith("generator/Concat_3"))
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array(v, np.float32), n) for n, v in (("past_pi", 4), ("no_phase", 0))
    )
    nodes.insert(at, helper.make_node("Where", ["never", join.input[1], "no_phase"], ["silent"]))
    nodes.insert(at, helper.make_node("Greater", [join.input[1], "past_pi"], ["never"]))
    join.input[1] = "silent"
    onnx.save(model, path)
    inputs = {
        "input_ids": np.array([PHONEMES]),
        "style": np.zeros((1, 256), np.float32),
        "speed": np.ones(1, np.float32),
    }
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(path, plain).run(None, inputs)
    return Job(path, inputs, keep_open=True, is_approximate=True), expected


SEQUENCES: dict[str, Case] = {
    **{f"causal-{length}": Attention(length, True) for length in (2048, 4096, 8192)},
    "unmasked-4096": Attention(4096, False),
    "alibi-4096": Attention(4096, True, True),
    "lstm": _lstm,
    "piper": _piper,
    "kokoro": _kokoro,
}
