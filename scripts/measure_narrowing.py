"""The error and the size that each value of `weights=` gives a text encoder and a language model."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import transformers

import apollo_tvm
from apollo_tvm.bench.hub import HUB_MODELS, HubModel
from apollo_tvm.bench.measure import distance

TEXT = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")
TOKENS = 256
MODELS = (
    HUB_MODELS["minilm"],
    HubModel("HuggingFaceTB/SmolLM2-135M-Instruct", ("input_ids",), "AutoModelForCausalLM", "logits"),
)


def perplexity(logits: np.ndarray, ids: np.ndarray) -> float:
    scores = logits[0, :-1].astype(float)
    surprise = np.logaddexp.reduce(scores, 1) - scores[np.arange(len(scores)), ids[0, 1:]]
    return float(np.exp(surprise.mean()))


def cosine(first: np.ndarray, second: np.ndarray) -> float:
    """Of the two sentence embeddings, each the mean over its tokens."""
    a, b = (each[0].astype(float).mean(0) for each in (first, second))
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def main() -> None:
    for each in MODELS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(each.repository)
        encoded = tokenizer(" ".join(TEXT.split()), return_tensors="np", truncation=True, max_length=TOKENS)
        inputs, module = {name: encoded[name] for name in each.input_names}, each.module()
        (expected,) = each.reference(inputs)
        for weights in (None, "float16", "int8", "int4"):
            model = apollo_tvm.compile(
                module, list(inputs.values()), weights=weights, cache=False, measure=False
            )
            result = model(*inputs.values())
            with tempfile.TemporaryDirectory() as folder:
                model.save(path := Path(folder, "model"))
                size = path.stat().st_size / 1e6
            quality = (
                f"perplexity {perplexity(result, inputs['input_ids']):.3f}"
                if each.result == "logits"
                else f"cosine {cosine(result, expected):.6f}"
            )
            error = distance([result], [expected])
            print(f"{each.repository} {weights}: {size:.0f} MB, error {error:.2g}, {quality}")


if __name__ == "__main__":
    main()
