"""Libraries that open ONNX Runtime's sessions themselves, set up to read their models from local folders."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

QUERY = "How do I catch an exception?"


@dataclass(frozen=True)
class Client:
    answer: Callable[[Sequence[str]], np.ndarray]
    session: Any


def fastembed_embedder(folder: Path) -> Client:
    """Each folder has a tokenizer's files and `model.onnx`."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    with suppress(ValueError):  # it is known already
        TextEmbedding.add_custom_model(
            "local/embed", PoolingType.MEAN, True, ModelSource("local"), 0, "model.onnx"
        )
    model = TextEmbedding("local/embed", specific_model_path=str(folder))
    return Client(lambda texts: np.stack(list(model.embed(texts))), model.model.model)


def fastembed_reranker(folder: Path) -> Client:
    from fastembed.common.model_description import ModelSource
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    with suppress(ValueError):  # as above
        TextCrossEncoder.add_custom_model("local/rerank", ModelSource("local"), "model.onnx")
    model = TextCrossEncoder("local/rerank", specific_model_path=str(folder))
    return Client(lambda texts: np.array(list(model.rerank(QUERY, texts))), model.model.model)


def chroma_embedder(folder: Path) -> Client:
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    embed = ONNXMiniLM_L6_V2()
    embed.DOWNLOAD_PATH, embed.EXTRACTED_FOLDER_NAME = folder.parent, folder.name
    return Client(lambda texts: np.stack(embed(list(texts))), embed.model)
