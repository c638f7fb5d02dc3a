"""The quantized and optimized files that people deploy, made with ONNX Runtime's own tools."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import version_converter

from apollo_tvm.bench.hub import HUB_MODELS, Arrays, HubModel, cache_folder, downloaded

TOKENS = (16, 128, 512)
CALIBRATIONS = 4
PER_CHANNEL_OPSET = 13
Maker = Callable[[Path, Path, HubModel], object]
"""Takes the float32 original, the file to write, and the model."""


@dataclass(frozen=True)
class Deployed:
    name: str
    model: HubModel
    original: Callable[[], Path]
    make: Maker
    is_int8: bool = True

    def file(self) -> Path:
        """Made once and kept."""
        path = cache_folder() / "deployed" / f"{self.name}.onnx"
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder, _quiet():
                original = Path(
                    shutil.copy(self.original(), Path(folder, "original.onnx"))
                )  # tools write beside it
                self.make(original, Path(folder, path.name), self.model)
                os.replace(Path(folder, path.name), path)
        return path

    def cases(self, seed: int = 0) -> dict[str, Arrays]:
        if "input_ids" not in self.model.input_names:
            return {self.name: self.model.inputs(seed=seed)}
        return {f"{self.name} {tokens}": self.model.inputs(seed=seed, tokens=tokens) for tokens in TOKENS}

    def samples(self, label: str) -> list[Arrays]:
        """Other inputs of one case's shapes, to calibrate on."""
        return [self.cases(seed)[label] for seed in range(1, 1 + CALIBRATIONS)]


@contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _optimized(original: Path, path: Path, _: HubModel) -> None:
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(str(original), "bert", opt_level=0).save_model_to_file(str(path))


def dynamic(original: Path, path: Path, _: HubModel) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(original, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def _optimized_dynamic(original: Path, path: Path, model: HubModel) -> None:
    _optimized(original, original, model)
    dynamic(original, path, model)


def static(form: str, original: Path, path: Path, model: HubModel) -> None:
    """Per channel, in the forms that ONNX Runtime runs fastest.

    With signed activations it leaves half of the products in float32, and of quantized embeddings it
    dequantizes the whole table in every call.
    """
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
        def __init__(self) -> None:
            self._samples = (model.inputs(seed=seed) for seed in range(1, 1 + CALIBRATIONS))

        def get_next(self) -> Any:
            return next(self._samples, None)

    if onnx.load(original).opset_import[0].version < PER_CHANNEL_OPSET:
        onnx.save(version_converter.convert_version(onnx.load(original), PER_CHANNEL_OPSET), original)
    is_text = "input_ids" in model.input_names
    quantization.quantize_static(
        original,
        path,
        Samples(),
        quantization.QuantFormat[form],
        op_types_to_quantize=["MatMul", "Gemm"] if is_text else None,  # a mask's range would swamp the scores
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def four_bit(original: Path, path: Path, _: HubModel) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(original), block_size=32, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _half(original: Path, path: Path, _: HubModel) -> None:
    from onnxruntime.transformers import float16, onnx_model

    converted = onnx_model.OnnxModel(
        float16.convert_float_to_float16(onnx.load(original), keep_io_types=True)
    )
    converted.save_model_to_file(str(path))


def _published(_original: Path, path: Path, _: HubModel) -> None:
    shutil.copy(downloaded(_MINILM, "onnx/model_quantized.onnx"), path)


_MINILM = "Xenova/all-MiniLM-L6-v2"
_TEXT = HUB_MODELS["minilm"], partial(downloaded, _MINILM, "onnx/model.onnx")
_IMAGE = HUB_MODELS["resnet-50"], HUB_MODELS["resnet-50"].onnx_file
DEPLOYED = {
    each.name: each
    for each in (
        Deployed("minilm-dynamic", *_TEXT, _published),
        Deployed("minilm-optimized", *_TEXT, _optimized, is_int8=False),
        Deployed("minilm-optimized-dynamic", *_TEXT, _optimized_dynamic),
        Deployed("minilm-static", *_TEXT, partial(static, "QDQ")),
        Deployed("minilm-4bit", *_TEXT, four_bit, is_int8=False),
        Deployed("minilm-float16", *_TEXT, _half, is_int8=False),
        Deployed("resnet-50-qdq", *_IMAGE, partial(static, "QDQ")),
        Deployed("resnet-50-qoperator", *_IMAGE, partial(static, "QOperator")),
    )
}
