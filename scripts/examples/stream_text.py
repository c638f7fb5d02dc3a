"""Stream a chat model's answer, one token at a time.

pip install onnxruntime-genai transformers
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smol
python scripts/examples/stream_text.py smol "Why is the sky blue?"
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import apollo_tvm


def generate(model: apollo_tvm.Model, prompt: Sequence[int], most: int, end: int) -> Iterator[int]:
    """Always the likeliest token."""
    state, new = model.new_state(capacity=len(prompt) + most), list(prompt)
    for _ in range(most):
        total = state.length + len(new)
        known = {"input_ids": np.array([new]), "attention_mask": np.ones((1, total), np.int64)}
        known["position_ids"] = np.arange(state.length, total)[None]
        scores = state(*(known[name] for name in model.input_names))
        if (token := int(scores[0, -1].argmax())) == end:
            return
        yield token
        new = [token]


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="with model.onnx and the tokenizer's files")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=100)
    given = parser.parse_args()
    model = apollo_tvm.compile(given.folder / "model.onnx", state={"past_key_values.*": "present.*"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.folder)
    chat = [{"role": "user", "content": given.question}]
    prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    screen = transformers.TextStreamer(tokenizer)
    for token in generate(model, prompt, given.tokens, tokenizer.eos_token_id):
        screen.put(np.array([token]))
    screen.end()


if __name__ == "__main__":
    main()
