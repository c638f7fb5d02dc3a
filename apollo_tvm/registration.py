"""`relax.get_pipeline("apollo")`. TVM calls this when it is imported, so it imports little itself."""

from __future__ import annotations

import importlib
from typing import Any


def register() -> None:
    importlib.import_module("tvm.relax.pipeline").PIPELINE_MAP.setdefault("apollo", _pipeline)


def _pipeline(**options: Any) -> Any:
    return importlib.import_module("apollo_tvm").pipeline(**options)
