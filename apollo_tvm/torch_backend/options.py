"""What `torch.compile(..., options={...})` may say."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from apollo_tvm.cost.records import LogPaths
from apollo_tvm.plan.report import Plan

_CHOICES = {"layers": (1, 2, 3), "library": ("measured", "never", "always")}


@dataclass(frozen=True)
class Options:
    layers: int = 3
    library: str = "measured"
    """When a matmul or convolution runs in PyTorch's library."""
    atomics: bool = False
    cache: str | os.PathLike[str] | bool = True
    tuning_log: LogPaths | None = None
    on_plan: Callable[[Plan], object] | None = None

    @staticmethod
    def of(given: Mapping[str, Any] | None) -> Options:
        known = [field.name for field in fields(Options)]
        for name, value in (given or {}).items():
            if name not in known:
                raise ValueError(f"unknown option {name!r}: apollo takes {', '.join(known)}")
            if name in _CHOICES and value not in _CHOICES[name]:
                raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value!r}")
        return Options(**given or {})
