"""`torch.compile(model, backend="apollo")`. An entry point names `backend`, so users import nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

_OPTIONS = (
    "layers",
    "library",
    "atomics",
    "cache",
    "tuning_log",
    "on_plan",
    "measure",
    "cost_model",
    "skip_padding",
    "skip_work",
)


def backend(
    module: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` names Inductor's presets, and changes nothing here."""
    from apollo_tvm.options import Options
    from apollo_tvm.torch_backend.autograd import compile_with_autograd

    if unknown := [name for name in options or {} if name not in _OPTIONS]:
        raise ValueError(f"unknown option {unknown[0]!r}: apollo takes {', '.join(_OPTIONS)}")
    return compile_with_autograd(module, examples, Options(**options or {}))
