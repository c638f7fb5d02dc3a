"""The graphs in tests/cases, their inputs, and the check of a model against float64."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from devtools.bundle.checks import Arrays, Call, check_results

CASES = sorted((Path(__file__).parents[2] / "tests/cases").glob("*.onnxtxt"))


def numpy_type(value: onnx.ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def inputs_of(model: onnx.ModelProto, path: Path) -> Arrays:
    beside = path.with_suffix(".json")
    settings = json.loads(beside.read_text()) if beside.exists() else {}
    random = np.random.default_rng(1)
    arrays = {}
    for value in model.graph.input:
        shape, given = [d.dim_value for d in value.type.tensor_type.shape.dim], settings.get(value.name, {})
        noise = random.normal(given.get("mean", 0), given.get("std", 1), shape)
        data = np.resize(np.array(given["values"], float), shape) if "values" in given else noise
        arrays[value.name] = np.asarray(data).astype(numpy_type(value))
    return arrays


def in_float64(model: onnx.ModelProto, arrays: Arrays) -> list[np.ndarray]:
    every = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | arrays
    with np.errstate(all="ignore"):
        wide = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in every.items()}
        return list(map(np.asarray, ReferenceEvaluator(model).run(None, wide)))  # type: ignore[arg-type]


def read_case(path: Path) -> tuple[onnx.ModelProto, Call]:
    model = onnx.parser.parse_model(path.read_text())
    arrays, types = inputs_of(model, path), [numpy_type(each).name for each in model.graph.output]
    atol = float({p.key: p.value for p in model.metadata_props}.get("atol", 1e-5))
    return model, Call(arrays, in_float64(model, arrays), types, atol)


def check_case(path: Path, compile_model: Callable[[onnx.ModelProto], Any]) -> None:
    model, call = read_case(path)
    results = check_results(compile_model(model)(**call.inputs), call)
    pairs = itertools.combinations([*call.inputs.values(), *results], 2)
    assert not any(itertools.starmap(np.shares_memory, pairs))
