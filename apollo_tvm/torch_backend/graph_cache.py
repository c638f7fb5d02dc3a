"""Keep whole programs in the cache, under a digest of all that they were compiled from."""

from __future__ import annotations

import io
import operator
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from apollo_tvm.build.cache import open_cache
from apollo_tvm.build.release import COMPILER, this_cpu
from apollo_tvm.frontend.digest import digest
from apollo_tvm.options import Options
from apollo_tvm.torch_backend.devices import precisions
from apollo_tvm.torch_backend.steps import Program

UNFIT = "at some sizes"


@dataclass(frozen=True)
class Kept:
    ours: Program
    in_torch: Program | None
    """For the sizes that break a condition of ours."""


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return str(value) if isinstance(value, torch._ops.OpOverload) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return operator.attrgetter(name)(torch.ops)


class GraphCache:
    """For graphs on the CPU. Operators that PyTorch runs are kept by name, so they are never stale."""

    def __init__(self, options: Options, graph: str | None) -> None:
        """`graph` is a digest, or None for a graph that cannot be kept."""
        self._folder = open_cache(options.cache) if graph else None
        self._options, self._graph = options, str(graph)

    def get(self) -> Kept | None:
        content = self._folder and self._folder.kernel(self._key())
        with suppress(AttributeError):  # an operator that this process has not registered
            return _Unpickler(io.BytesIO(content)).load() if content else None  # type: ignore[no-any-return]
        return None

    def add(self, kept: Kept) -> None:
        if self._folder:
            _Pickler(content := io.BytesIO()).dump(kept)
            self._folder.add_kernel(self._key(), content.getvalue())

    def _key(self) -> str:
        """Whatever else comes to steer the compiler belongs in this list. None of it may need TVM."""
        options = self._options
        chosen = (
            options.layers,
            options.library,
            options.measure,
            options.tuning,
            options.skip_padding,
            options.skip_work,
        )
        trees = Path(options.cost_model).read_bytes() if options.cost_model else b""
        torchs = torch.__version__, torch.version.git_version, torch.get_num_threads(), precisions()
        return digest([COMPILER, self._graph, repr((chosen, torchs, _passes_context())), trees, this_cpu()])


def _passes_context() -> str | None:
    """TVM's own passes obey the caller's, unless that is the default."""
    context = getattr(sys.modules.get("tvm.ir.transform"), "PassContext", None)
    return str(context.current()) if context and str(context.current()) != str(context()) else None
