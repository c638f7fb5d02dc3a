"""Random models with state, beside ONNX Runtime with its outputs fed back."""

from __future__ import annotations

import copy
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

import apollo_tvm
from devtools.fuzz.findings import RIGHT, UNTESTED, WRONG, Failure
from devtools.fuzz.node_trial import by_onnx_runtime, difference_of
from devtools.fuzz.onnx_text import model_of

RING, ROOM = 5, 40
# Each takes `old` to `new`. `x` is (batch, 2, step, 16), and `at` counts each sample's positions so far.
_KINDS: dict[str, tuple[int | None, str]] = {
    "grows": (None, "new = Concat<axis=2>(old, x)"),
    "grows in front": (None, "new = Concat<axis=2>(x, old)"),
    "grows twice": (None, "new = Concat<axis=2>(old, x, x)"),
    "fades": (None, "tmp = Mul(old, half) new = Concat<axis=2>(tmp, x)"),
    "slides": (None, "tmp = Concat<axis=2>(old, x) new = Slice(tmp, back, far, axis)"),
    "forgets": (None, "new = Neg(x)"),
    "sums": (1, "tmp = ReduceSum(x, axis) new = Add(old, tmp)"),
    "stays": (2, "new = Identity(old)"),
    "ring": (RING, 'new = TensorScatter<mode="circular">(old, x, at)'),
    "preallocated": (ROOM, "new = TensorScatter(old, x, at)"),
    "feeds on itself": (
        ROOM,
        "tmp = ReduceMean(old, axis) sum = Add(x, tmp) new = TensorScatter(old, sum, at)",
    ),
}
_READS = (
    "read = ReduceSum(new, axis)",
    "read = ReduceSum(old, axis)",
    "one = ReduceSum(new, axis) two = ReduceSum(old, axis) read = Sub(one, two)",
    "one = Transpose<perm=[0,1,3,2]>(new) two = MatMul(x, one) odds = Softmax(two) read = MatMul(odds, new)",
)


@dataclass(frozen=True)
class StateCase:
    tensors: tuple[tuple[str, str, str], ...]
    """Each one's kind, how it is read, and the name of its open length."""
    steps: tuple[int, ...]
    batch: int

    @staticmethod
    def drawn(seed: int) -> StateCase:
        draw = random.Random(seed)
        tensors = (
            (draw.choice(list(_KINDS)), draw.choice(_READS), draw.choice("tu"))
            for _ in range(draw.randint(1, 3))
        )
        return StateCase(tuple(tensors), tuple(draw.choices([1, 1, 2, 4], k=6)), draw.randint(1, 2))

    def smaller(self) -> Sequence[StateCase]:
        fewer = (self.tensors[:n] + self.tensors[n + 1 :] for n in range(len(self.tensors)))
        return [replace(self, tensors=each) for each in fewer if each]

    def attempt(self) -> str | Failure:
        model, noise = self._model(), np.random.default_rng(0)
        lengths = {f"old{n}": _KINDS[kind][0] or 0 for n, (kind, _, _) in enumerate(self.tensors)}
        kept = {
            name: noise.standard_normal((self.batch, 2, n, 16), np.float32) for name, n in lengths.items()
        }
        try:
            state = apollo_tvm.compile(model, cache=False, state={"old*": "new*"}).new_state(ROOM, kept)
            for number, count in enumerate(self.steps):
                x = noise.standard_normal((self.batch, 2, count, 16), np.float32)
                feed: dict[str, np.ndarray] = {"x": x, "at": np.arange(self.batch) + sum(self.steps[:number])}
                if (wanted := by_onnx_runtime(model, feed | kept)) is None:
                    return UNTESTED
                state = copy.copy(state) if number == 3 else state
                got = [state(**feed), *state.tensors().values()]
                if difference := difference_of(got, wanted):
                    return Failure(WRONG, f"call {number}: {difference}")
                kept = dict(zip(kept, wanted[1:], strict=True))
        except Exception as error:  # any is a finding
            return Failure.of(error)
        return RIGHT

    def _model(self) -> onnx.ModelProto:
        inputs, lines = ["float[b,2,s,16] x", "int64[b] at"], []
        for n, (kind, read, name) in enumerate(self.tensors):
            length, line = _KINDS[kind]
            inputs.append(f"float[b,2,{length or name},16] old{n}")
            lines.append(re.sub(r"\b(old|new|tmp|sum|read|one|two|odds)\b", rf"\g<1>{n}", f"{line} {read}"))
        numbers = range(len(self.tensors))
        lines.append(f"y = Sum(x, {', '.join(f'read{n}' for n in numbers)})")
        signature = f"({', '.join(inputs)}) => (float[] y{''.join(f', float[] new{n}' for n in numbers)})"
        bounds = {"axis": [2], "back": [-3], "far": [2**62]}
        return model_of(signature, " ".join(lines), 24, half=np.float32(0.5), **bounds)
