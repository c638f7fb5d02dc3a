"""`torch.compile(model, backend="apollo")`. An entry point names `backend`, so users import nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def backend(
    module: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` names Inductor's presets, and changes nothing here."""
    from apollo_tvm.torch_backend.autograd import compile_with_autograd
    from apollo_tvm.torch_backend.options import Options

    return compile_with_autograd(module, examples, Options.of(options))
