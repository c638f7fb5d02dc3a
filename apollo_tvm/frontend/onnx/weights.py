"""Where an ONNX model's weights lie. This needs no TVM."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx import external_data_helper


def weights_of(model: onnx.ModelProto) -> Iterable[onnx.TensorProto]:
    return external_data_helper._get_all_tensors(model)


def files_of(model: onnx.ModelProto, folder: Path) -> set[Path]:
    """The files beside a model that hold its weights."""
    entries = (entry for each in weights_of(model) for entry in each.external_data)
    return {folder / str(entry.value) for entry in entries if entry.key == "location"}
