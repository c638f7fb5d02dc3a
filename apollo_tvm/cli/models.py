"""The model that a word on the command line names."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx

from apollo_tvm.bench.workloads import WORKLOADS, BuiltIn
from apollo_tvm.cli.options import Arrays, fit_inputs
from apollo_tvm.frontend.limits import check_shape
from apollo_tvm.frontend.onnx.checks import check_model
from apollo_tvm.frontend.onnx.file import load_onnx, onnx_signature
from apollo_tvm.runtime.signature import Signature


def built_in(word: str) -> BuiltIn | None:
    """A file of the same name comes first."""
    return BuiltIn(WORKLOADS[word]) if word in WORKLOADS and not Path(word).is_file() else None


def open_model(
    word: str, inputs: Path | None, shapes: Sequence[str] | None
) -> tuple[onnx.ModelProto, Signature, Arrays | None]:
    """The model, its signature with the given shapes filled in, and the given inputs."""
    workload = origin.make() if (origin := built_in(word)) else None
    proto = workload.to_onnx() if workload else load_onnx(word)
    check_model(proto)
    signature, arrays = fit_inputs(
        onnx_signature(proto), inputs, shapes, workload.inputs if workload else None
    )
    for each in signature.inputs:
        check_shape(each.name, each.shape or ())
    return proto, signature, arrays


def source_to_compile(
    word: str, inputs: Path | None, shapes: Sequence[str] | None
) -> tuple[str | onnx.ModelProto, Signature, Arrays | None]:
    """As `open_model`, but a file stays a path, so that the compiler can let go of its weights."""
    proto, signature, arrays = open_model(word, inputs, shapes)
    return proto if built_in(word) else word, signature, arrays
