"""Apollo's operator fusion for Apache TVM. The public surface is listed in docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from apollo_tvm.errors import InputError, ModelError

if TYPE_CHECKING:
    from apollo_tvm.compiler.entries import compile, pipeline
    from apollo_tvm.explaining.explanation import explain
    from apollo_tvm.frontend.custom.combine import Combine
    from apollo_tvm.frontend.custom.md_hom import md_hom
    from apollo_tvm.runtime.model import Model, load
    from apollo_tvm.runtime.plan import Plan
    from apollo_tvm.runtime.state import State
    from apollo_tvm.session.patch import patch_onnxruntime
    from apollo_tvm.session.session import InferenceSession
    from apollo_tvm.tuning.run import tune

__all__ = [
    "Combine",
    "InferenceSession",
    "InputError",
    "Model",
    "ModelError",
    "Plan",
    "State",
    "compile",
    "explain",
    "load",
    "md_hom",
    "patch_onnxruntime",
    "pipeline",
    "tune",
]

# Each is imported at its first use, so that `load` does not bring in the compiler.
_HOMES = {
    "compile": "compiler.entries",
    "pipeline": "compiler.entries",
    "explain": "explaining.explanation",
    "tune": "tuning.run",
    "md_hom": "frontend.custom.md_hom",
    "Combine": "frontend.custom.combine",
    "Model": "runtime.model",
    "load": "runtime.model",
    "Plan": "runtime.plan",
    "State": "runtime.state",
    "InferenceSession": "session.session",
    "patch_onnxruntime": "session.patch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
