"""One conversation with each engine. It takes tokens, and gives the scores of the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from apollo_tvm.bench.generate.files import STATE, Decoder
from apollo_tvm.compiler.entries import compile
from apollo_tvm.runtime.threads import core_count

CAPACITY = 4096
SPECTROGRAM = 1, 80, 3000
Conversation = Callable[[np.ndarray, int], np.ndarray]
"""Takes the new tokens, and how many came before."""


def audio() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(SPECTROGRAM, np.float32) / 2


def _mask(ids: np.ndarray, past: int) -> np.ndarray:
    return np.ones((1, past + ids.shape[1]), np.int64)


class Ours:
    def __init__(self, decoder: Decoder) -> None:
        self._model = compile(decoder.file(), state=STATE)
        encoder = decoder.folder() / "encoder_model.onnx"
        self._encoder = compile(encoder, [audio()]) if decoder.hears else None
        self.state = self._model.new_state(CAPACITY)

    def start(self) -> Conversation:
        self.state = state = self._model.new_state(CAPACITY)
        if self._encoder is None:
            return lambda ids, past: state(ids, _mask(ids, past))[0, -1]
        heard = self._encoder(audio())
        return lambda ids, past: state(ids, heard, np.array([past > 0]))[0, -1]


class OnnxRuntime:
    """As onnxruntime-genai runs it, `GroupQueryAttention` has one buffer for the past and the present."""

    def __init__(self, decoder: Decoder) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = core_count(), 3
        self._value = onnxruntime.OrtValue.ortvalue_from_numpy
        self._session = onnxruntime.InferenceSession(decoder.file(), options)
        encoder = decoder.folder() / "encoder_model.onnx"
        self._encoder = onnxruntime.InferenceSession(encoder, options) if decoder.hears else None
        pasts = (each for each in self._session.get_inputs() if each.name.startswith("past_key_values"))
        self._heads = {each.name: each.shape[1] for each in pasts}

    def start(self) -> Conversation:
        return self._in_place() if self._encoder is None else self._hearing()

    def _zeros(self, length: int) -> dict[str, Any]:
        return {
            name: self._value(np.zeros((1, n, length, 64), np.float32)) for name, n in self._heads.items()
        }

    def _in_place(self) -> Conversation:
        binding, buffers = self._session.io_binding(), self._zeros(CAPACITY)
        binding.bind_output("logits")  # first, so that it is the first result
        for name in buffers:
            binding.bind_ortvalue_input(name, buffers[name])
            binding.bind_ortvalue_output(_present(name), buffers[name])

        def run(ids: np.ndarray, past: int, _alive: object = buffers) -> np.ndarray:
            binding.bind_cpu_input("input_ids", ids)
            binding.bind_cpu_input("attention_mask", _mask(ids, past))
            binding.bind_output("logits")
            self._session.run_with_iobinding(binding)
            return np.asarray(binding.get_outputs()[0].numpy()[0, -1])

        return run

    def _hearing(self) -> Conversation:
        assert self._encoder
        (heard,) = self._encoder.run(None, {"input_features": audio()})
        given = self._zeros(0) | {"encoder_hidden_states": self._value(heard)}

        def run(ids: np.ndarray, past: int) -> np.ndarray:
            given.update(input_ids=self._value(ids), use_cache_branch=self._value(np.array([past > 0])))
            kept = [name for name in self._heads if ".decoder." in name or not past]
            scores, *presents = self._session.run_with_ort_values(["logits", *map(_present, kept)], given)
            given.update(zip(kept, presents, strict=True))
            return np.asarray(scores.numpy()[0, -1])

        return run


def _present(past: str) -> str:
    return past.replace("past_key_values", "present")
