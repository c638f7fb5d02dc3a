"""Time fastembed and Chroma, with their tokenizers, with and without `patch_onnxruntime`."""

from __future__ import annotations

import re
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import typer
from huggingface_hub import snapshot_download

import apollo_tvm
from apollo_tvm.bench.batches import SERVICES
from apollo_tvm.cost.timer import seconds_of
from devtools import clients

PAUSE_SECONDS = 0.2  # for ONNX Runtime's threads to stop spinning
CLIENTS = {
    "fastembed, embedding": (clients.fastembed_embedder, "embed-minilm"),
    "fastembed, reranking": (clients.fastembed_reranker, "rerank-minilm"),
    "Chroma": (clients.chroma_embedder, "embed-minilm"),
}


def sentences(count: int) -> list[str]:
    """The prose of Python's own reference."""
    text = " ".join(
        x for each in topics.values() for x in each.split("\n\n") if x[:1].isupper() and "\n  " not in x
    )
    found = sorted(set(re.split(r"(?<=\.) (?=[A-Z])", " ".join(text.split()))))
    return list(np.random.default_rng(0).choice(found, count, replace=False))


def _seconds(client: clients.Client, texts: list[str]) -> float:
    time.sleep(PAUSE_SECONDS)
    return seconds_of(partial(client.answer, texts))


def main(texts: int = 256, rounds: int = 5) -> None:
    given = sentences(texts)
    for name, (make, model) in CLIENTS.items():
        service = SERVICES[model]
        with tempfile.TemporaryDirectory() as folder:
            files = Path(snapshot_download(service.model.repository, allow_patterns=["*.json", "*.txt"]))
            for file in files.glob("*.*"):
                Path(folder, file.name).symlink_to(file)
            Path(folder, "model.onnx").symlink_to(service.file())
            plain = make(Path(folder))
            with apollo_tvm.patch_onnxruntime(skip_padding=service.skip_padding):
                patched = make(Path(folder))
            patched.session.wait()
            patched.answer(given)
            error = np.abs(patched.answer(given) - plain.answer(given)).max()
            times = [[_seconds(each, given) for each in (plain, patched)] for _ in range(rounds)]
        theirs, ours = np.median(times, 0) * 1e3
        typer.echo(f"{name}: {theirs:.0f} ms, patched {ours:.0f} ms by {patched.session.engine}: ", nl=False)
        typer.echo(f"{theirs / ours:.2f}×; largest difference {error:.1e}")


if __name__ == "__main__":
    typer.run(main)
