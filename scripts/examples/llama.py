"""A small Llama in `relax.frontend.nn`: explain it, tune it, add a TIR pass, export it, and compare.

`python scripts/compare_stock.py scripts/examples/llama.py` compares `module` too.
"""

import os
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op

import apollo_tvm
from apollo_tvm.bench.stock import stock_pipeline

WORDS, WIDTH, HEADS, HIDDEN, LAYERS = 200, 64, 4, 160, 2
HEAD = WIDTH // HEADS
TUNING_SECONDS = float(os.environ.get("TUNING_SECONDS", "30"))


def rotary(x: te.Tensor, past: te.Tensor) -> te.Tensor:
    """The custom operator: turn each head of `x[head, token]` by its token's position."""

    def element(h: Any, t: Any, d: Any) -> Any:
        rate = te.power(tirx.const(1e4, "float32"), (d % (HEAD // 2)).astype("float32") * (-2 / HEAD))
        angle = (t + past.shape[1]).astype("float32") * rate
        partner = x[h, t, (d + HEAD // 2) % HEAD] * tirx.Select(d < HEAD // 2, -1.0, 1.0)
        return x[h, t, d] * te.cos(angle) + partner * te.sin(angle)

    return te.compute(x.shape, element, "rotary")


def causal(scores: te.Tensor) -> te.Tensor:
    """The last query sees every key."""
    earlier = scores.shape[2] - scores.shape[1]
    return te.compute(
        scores.shape, lambda h, q, k: tirx.Select(k <= q + earlier, scores[h, q, k], -1e30), "causal"
    )


class Layer(nn.Module):
    def __init__(self) -> None:
        self.before_attention, self.before_mlp = (nn.RMSNorm(WIDTH, -1, bias=False) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: nn.Tensor, past_keys: nn.Tensor, past_values: nn.Tensor) -> tuple[nn.Tensor, ...]:
        normed, tokens = self.before_attention(x), x.shape[0]
        q, k, v = (
            op.permute_dims(op.reshape(each(normed), [tokens, HEADS, HEAD]), [1, 0, 2])
            for each in (self.q, self.k, self.v)
        )
        q, k = (op.tensor_expr_op(rotary, "rotary", [each, past_keys]) for each in (q, k))
        keys, values = op.concat([past_keys, k], 1), op.concat([past_values, v], 1)
        scores = op.matmul(q, op.permute_dims(keys, [0, 2, 1])) * HEAD**-0.5
        mixed = op.matmul(op.softmax(op.tensor_expr_op(causal, "causal", [scores]), -1), values)
        x = x + self.o(op.reshape(op.permute_dims(mixed, [1, 0, 2]), [tokens, WIDTH]))
        normed = self.before_mlp(x)
        return x + self.down(op.silu(self.gate(normed)) * self.up(normed)), keys, values


class Llama(nn.Module):
    def __init__(self) -> None:
        self.words, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Layer() for _ in range(LAYERS)])
        self.norm, self.head = nn.RMSNorm(WIDTH, -1, bias=False), nn.Linear(WIDTH, WORDS, bias=False)

    def prefill(self, tokens: nn.Tensor) -> Any:
        return self.decode(tokens, [op.zeros([HEADS, 0, HEAD])] * (2 * LAYERS))

    def decode(self, tokens: nn.Tensor, cache: list[nn.Tensor]) -> Any:
        x, grown = self.words(tokens), []
        for n, layer in enumerate(self.layers):
            x, keys, values = layer(x, cache[2 * n], cache[2 * n + 1])
            grown += [keys, values]
        return self.head(self.norm(x)), grown


def reference(weights: dict[str, np.ndarray], tokens: np.ndarray) -> np.ndarray:
    """The logits of all the tokens at once, in float64."""

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ weights[f"{name}.weight"].T

    def turned(x: np.ndarray) -> np.ndarray:
        angle = np.tile(np.arange(len(tokens))[:, None] * 1e4 ** (-np.arange(0, HEAD, 2) / HEAD), 2)
        first, second = np.split(x, 2, -1)
        return x * np.cos(angle) + np.concatenate([-second, first], -1) * np.sin(angle)

    x = weights["words.weight"][tokens].astype(float)
    for at in (f"layers.{n}." for n in range(LAYERS)):
        normed = norm(x, at + "before_attention")
        q, k, v = (linear(normed, at + each).reshape(-1, HEADS, HEAD).swapaxes(0, 1) for each in "qkv")
        scores = np.tril(np.exp(turned(q) @ turned(k).swapaxes(1, 2) * HEAD**-0.5))
        mixed = (scores / scores.sum(-1, keepdims=True)) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(-1, WIDTH), at + "o")
        gate, up = (linear(norm(x, at + "before_mlp"), at + each) for each in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, at + "down")
    return linear(norm(x, "norm"), "head")


@tirx.transform.prim_func_pass(opt_level=0)
def unroll_short_loops(kernel: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    """A TIR pass of our own."""

    def unrolled(loop: tirx.For) -> tirx.For:
        short = isinstance(loop.extent, tirx.IntImm) and 1 < loop.extent.value <= 4
        if loop.kind != tirx.ForKind.SERIAL or not short:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.For, unrolled)))


PACKED = {"$": {"param_mode": "packed", "effect_mode": "none"}}
PAST = [nn.spec.Tensor([HEADS, "past", HEAD], "float32") for _ in range(2 * LAYERS)]
module, parameters = Llama().export_tvm(
    {
        "prefill": {"tokens": nn.spec.Tensor(["length"], "int32"), **PACKED},
        "decode": {"tokens": nn.spec.Tensor([1], "int32"), "cache": PAST, **PACKED},
    }
)


def main(folder: Path) -> None:
    explanation = apollo_tvm.explain(module)
    print(str(explanation).splitlines()[-1])

    log = folder / "llama.jsonl"
    print(apollo_tvm.tune(module, log=log, budget=TUNING_SECONDS))

    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    lowered = apollo_tvm.pipeline(target, tuning_log=log, tir_passes=[unroll_short_loops])(module)
    plan = apollo_tvm.Plan.of(lowered)
    assert {kernel.function for kernel in plan.kernels} == {"prefill", "decode"}
    assert plan.tuning["hit"] and not plan.fallbacks
    tvm.compile(lowered, target, relax_pipeline=None).export_library(str(folder / "llama.so"))

    ours = relax.VirtualMachine(tvm.runtime.load_module(str(folder / "llama.so")), tvm.cpu())
    stock = tvm.compile(module, target, relax_pipeline=stock_pipeline(target))
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.15, p.shape).astype("float32") for name, p in parameters}
    packed = [tvm.runtime.tensor(each) for each in weights.values()]
    tokens = random.integers(WORDS, size=38).astype("int32")
    prompt, last = tvm.runtime.tensor(tokens[:-1]), tvm.runtime.tensor(tokens[-1:])
    expected = reference(weights, tokens)
    for name, machine in (("apollo-tvm", ours), ("stock TVM", relax.VirtualMachine(stock, tvm.cpu()))):
        logits, cache = machine["prefill"](prompt, packed)
        np.testing.assert_allclose(logits.numpy(), expected[:-1], atol=2e-5)
        np.testing.assert_allclose(
            machine["decode"](last, cache, packed)[0].numpy(), expected[-1:], atol=2e-5
        )
        for function, arguments in (("prefill", [prompt, packed]), ("decode", [last, cache, packed])):
            seconds = min(timeit.repeat(partial(machine[function], *arguments), number=10, repeat=20)) / 10
            print(f"{name:<11} {function:<8} {seconds * 1e6:6.0f} µs")
    print("Stock TVM has generic parallel and vectorised schedules.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
