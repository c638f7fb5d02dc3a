"""ONNX Runtime itself, if it is installed, and its kinds of error."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import Any

from apollo_tvm.errors import InputError, ModelError

CPU = "CPUExecutionProvider"
IS_INSTALLED = importlib.util.find_spec("onnxruntime") is not None
_CODES = {"Fail": "1 : FAIL", "InvalidArgument": "2 : INVALID_ARGUMENT", "NoSuchFile": "3 : NO_SUCHFILE"}


def originals() -> Any:
    """The module of its own classes, which no patch touches.

    If we are the first to import it, its telemetry stays off: nobody asked for it, and its thread would hang
    every forked child at exit.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")


def error(kind: str, message: object) -> Exception:
    """What ONNX Runtime raises for such a mistake. Without it, one of ours."""
    if not IS_INSTALLED:
        return (ModelError if kind == "NoSuchFile" else InputError)(str(message))
    return getattr(originals().C, kind)(f"[ONNXRuntimeError] : {_CODES[kind]} : {message}")  # type: ignore[no-any-return]
