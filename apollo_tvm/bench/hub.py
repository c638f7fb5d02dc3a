"""Published models from the Hugging Face hub, as torch modules and as ONNX files."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import io
import logging
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from apollo_tvm.errors import ModelError

Arrays = dict[str, np.ndarray]
TOKENS = 128
PIXELS = 224
MEAN = "mean"  # a result: the mean of the real tokens' rows, of length 1
PACKAGES = ("torch", "transformers", "onnxscript")
_ORDINARY_TOKENS = range(1000, 30000)  # neither special nor unknown in any of the vocabularies


@dataclass(frozen=True)
class HubModel:
    repository: str
    input_names: tuple[str, ...]
    loader: str = "AutoModel"
    result: str = "last_hidden_state"

    def inputs(self, batch: int = 1, tokens: int = TOKENS, seed: int = 0) -> Arrays:
        generator = np.random.default_rng(seed)
        known: Arrays = {
            "input_ids": generator.integers(_ORDINARY_TOKENS.start, _ORDINARY_TOKENS.stop, (batch, tokens)),
            "attention_mask": np.ones((batch, tokens), np.int64),
            "token_type_ids": np.zeros((batch, tokens), np.int64),
            "pixel_values": generator.standard_normal((batch, 3, PIXELS, PIXELS), np.float32),
        }
        return {name: known[name] for name in self.input_names}

    def module(self) -> Any:
        """A torch module that takes the inputs in order, and returns one tensor."""
        if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
            raise ModelError(f"{self.repository} needs more packages: pip install {' '.join(missing)}")
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            network = getattr(transformers, self.loader).from_pretrained(self.repository, dtype=torch.float32)
        except OSError as error:
            raise ModelError(f"cannot download {self.repository}: {' '.join(str(error).split())}") from error
        network.config.use_cache = False
        names, result = self.input_names, self.result

        class OneResult(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.network = network

            def forward(self, *tensors: Any) -> Any:
                results = self.network(**(inputs := dict(zip(names, tensors, strict=True))))
                if result != MEAN:
                    return results[result]
                mask = inputs["attention_mask"].unsqueeze(-1).expand_as(results[0]).float()
                return torch.nn.functional.normalize((results[0] * mask).sum(1) / mask.sum(1).clamp(min=1e-9))

        return OneResult().eval().requires_grad_(False)

    def reference(self, inputs: Arrays) -> list[np.ndarray]:
        return [self.module()(*_tensors(inputs)).numpy()]

    def onnx_file(self, keep_open: bool = False) -> Path:
        """The export for the default inputs' shapes, or for any batch and length. It is made only once."""
        path = cache_folder() / f"{self.repository.replace('/', '--')}{'--open' * keep_open}.onnx"
        if not path.is_file():
            module = self.module()
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                self._export(module, Path(folder) / path.name, keep_open)
                os.replace(Path(folder) / path.name, path)
        return path

    def _export(self, module: Any, path: Path, keep_open: bool) -> None:
        import torch

        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module,
                _tensors(self.inputs(1 + keep_open)),
                path,
                input_names=self.input_names,
                output_names=[self.result],
                external_data=False,
                dynamic_shapes=((sizes,) * len(self.input_names),) if keep_open else None,
            )


def downloaded(repository: str, file: str) -> Path:
    if importlib.util.find_spec("huggingface_hub") is None:
        raise ModelError(f"{repository} needs more packages: pip install huggingface_hub")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except OSError as error:
        raise ModelError(f"cannot download {repository}: {' '.join(str(error).split())}") from error


def _tensors(inputs: Arrays) -> tuple[Any, ...]:
    import torch

    return tuple(map(torch.from_numpy, inputs.values()))


def cache_folder() -> Path:
    """Each release of the exporting packages writes another graph."""
    versions = (importlib.metadata.version(name) for name in PACKAGES if importlib.util.find_spec(name))
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "apollo-tvm-bench" / "-".join(versions)


_TEXT = ("input_ids", "attention_mask", "token_type_ids")
_IMAGE = ("pixel_values",)
HUB_MODELS = {
    "minilm": HubModel("sentence-transformers/all-MiniLM-L6-v2", _TEXT),
    "bert-base": HubModel("google-bert/bert-base-uncased", _TEXT),
    "distilgpt2": HubModel("distilbert/distilgpt2", _TEXT[:2], "AutoModelForCausalLM", "logits"),
    "resnet-50": HubModel("microsoft/resnet-50", _IMAGE, "AutoModelForImageClassification", "logits"),
    "dinov2-small": HubModel("facebook/dinov2-small", _IMAGE),
}
