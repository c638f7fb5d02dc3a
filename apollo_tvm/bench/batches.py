"""Padded batches of texts, as embedding and reranking services get them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from apollo_tvm.bench.engines import Job, reference_outputs
from apollo_tvm.bench.hub import MEAN, Arrays, HubModel, downloaded

MASK, SPREAD, LONGEST = "attention_mask", 0.6, 256
_TEXT = "input_ids", MASK, "token_type_ids"
_MPNET = HubModel("sentence-transformers/all-mpnet-base-v2", _TEXT[:2], result=MEAN)
_RERANKER = HubModel(
    "cross-encoder/ms-marco-MiniLM-L6-v2", _TEXT, "AutoModelForSequenceClassification", "logits"
)


@dataclass(frozen=True)
class Batch:
    texts: int
    median: int
    """Of the lengths, which are log-normal."""
    length: int | None = None
    """To which each text is padded; by default that of the longest."""

    def __str__(self) -> str:
        return f"{self.texts}×{self.median}" + f" in {self.length}" * bool(self.length)

    def inputs(self, model: HubModel) -> Arrays:
        drawn = np.random.default_rng([self.texts, self.median]).lognormal(
            np.log(self.median), SPREAD, self.texts
        )
        lengths = drawn.round().clip(3, LONGEST)
        mask = np.arange(self.length or int(lengths.max())) < lengths[:, None]
        return {name: array * mask for name, array in model.inputs(*mask.shape).items()}


@dataclass(frozen=True)
class Service:
    name: str
    model: HubModel
    file: Callable[[], Path]
    batches: tuple[Batch, ...]
    skip_padding: str | None = None
    """For a file whose result has a row for each token."""

    def jobs(self) -> Iterator[tuple[str, Job, list[np.ndarray]]]:
        for batch in self.batches:
            job = Job(
                self.file(),
                batch.inputs(self.model),
                keep_open=True,
                mask=MASK,
                skip_padding=self.skip_padding,
            )
            yield f"{self.name} {batch}", job, job.without_padding(reference_outputs(job))


SERVICES = {
    each.name: each
    for each in (
        Service(
            "embed-minilm",
            HubModel("Xenova/all-MiniLM-L6-v2", _TEXT),
            partial(downloaded, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
            (Batch(8, 80), Batch(64, 20), Batch(32, 40, LONGEST)),
            MASK,
        ),
        Service(
            "embed-mpnet", _MPNET, partial(_MPNET.onnx_file, keep_open=True), (Batch(8, 40), Batch(32, 20))
        ),
        Service(
            "rerank-minilm",
            _RERANKER,
            partial(_RERANKER.onnx_file, keep_open=True),
            (Batch(16, 80), Batch(64, 40)),
        ),
    )
}
