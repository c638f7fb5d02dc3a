"""Small ONNX models, written as text."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx


def model_of(signature: str, body: str, opset: int = 21, **weights: Any) -> onnx.ModelProto:
    """It may use ONNX Runtime's own operators."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return model
