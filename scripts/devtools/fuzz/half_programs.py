"""Random half-precision models in which one value is read in two ways. Both readers must see one number."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import apollo_tvm
from devtools.fuzz.findings import RIGHT, WRONG, Failure
from devtools.fuzz.onnx_text import model_of

# Each line takes `a` to `b`. `x` is the input.
_ARITHMETIC = (
    "b = MatMul(a, w)",
    "b = Add(a, x)",
    "b = Add(a, bias)",
    "b = Mul(a, bias)",
    "b = Tanh(a)",
    "b = Relu(a)",
    "b = Softmax(a)",
    "b = LayerNormalization(a, bias)",
    "c = ReduceMean(a, last) b = Sub(a, c)",
)
_SAME = (
    "b = Identity(a)",
    "c = Neg(a) b = Neg(c)",
    "c = Transpose(a) b = Transpose(c)",
    "c = Reshape(a, last) d = Shape(x) b = Reshape(c, d)",
    "b = Gather<axis=1>(a, every)",
    "b = Max(a, a)",
    "b = Clip(a)",
    "c = Concat<axis=1>(a, x) b = Slice(c, first, width, last)",
    "c = Cast<to=1>(a) b = Cast<to=10>(c)",
    "c = Greater(x, bias) b = Where(c, a, a)",
)
# With `p` and `q` equal, the least of each row of `y` is 0.
_MEETINGS = (
    "y = Sub(p, q)",
    "m = ReduceMin(q, last) y = Sub(p, m)",
    "m = ReduceMax(q, last) y = Sub(m, p)",
    "m = ReduceMax(q, last) c = Less(p, m) y = Cast<to=10>(c)",
    "m = ReduceMin(q, last) c = Cast<to=1>(p) d = Cast<to=1>(m) e = Sub(c, d) y = Cast<to=10>(e)",
    "m = ArgMin<axis=1>(q) c = GatherElements<axis=1>(q, m) y = Sub(p, c)",
)


@dataclass(frozen=True)
class HalfCase:
    arithmetic: tuple[str, ...]
    ways: tuple[tuple[str, ...], ...]
    meeting: str
    width: int
    returns_it: bool

    @staticmethod
    def drawn(seed: int) -> HalfCase:
        draw = random.Random(seed)
        arithmetic = (
            *_ARITHMETIC[: draw.choice([0, 1, 1])],
            *draw.choices(_ARITHMETIC, k=draw.randint(1, 3)),
        )
        ways = tuple(tuple(draw.choices(_SAME, k=draw.randint(0, 2))) for _ in range(2))
        return HalfCase(
            arithmetic, ways, draw.choice(_MEETINGS), draw.choice([24, 128, 131]), draw.random() < 0.2
        )

    def smaller(self) -> Sequence[HalfCase]:
        shorter = (self.arithmetic[:n] + self.arithmetic[n + 1 :] for n in range(len(self.arithmetic)))
        return [replace(self, arithmetic=each) for each in shorter]

    def attempt(self) -> str | Failure:
        noise, width = np.random.default_rng(0), self.width
        x, w, bias = (np.float16(noise.normal(size=shape)) for shape in ((8, width), (width, width), width))
        chains = (("x", self.arithmetic, "h"), ("h", self.ways[0], "p"), ("h", self.ways[1], "q"))
        model = model_of(
            f"(float16[n,{width}] x) => (float16[] y{', float16[] h' * self.returns_it})",
            " ".join([*(_chained(*each) for each in chains), self.meeting]),
            w=w / 8,
            bias=bias,
            last=[-1],
            first=[0],
            width=[width],
            every=np.arange(width),
        )
        try:
            results = apollo_tvm.compile(model, cache=False, measure=False)(x)
        except Exception as error:  # any is a finding
            return Failure.of(error)
        least = (results[0] if self.returns_it else results).min(-1)
        return Failure(WRONG, f"the rows' least elements are {least}") if least.any() else RIGHT


def _chained(source: str, lines: Sequence[str], result: str) -> str:
    text = []
    for n, line in enumerate(lines):
        own = re.sub(r"\b[bcd]\b", rf"{result}_\g<0>{n}", line)
        text.append(re.sub(r"\ba\b", source, own))
        source = f"{result}_b{n}"
    return " ".join([*text, f"{result} = Identity({source})"])
