"""A forward or backward graph, which is compiled at its first call unless the cache has it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from apollo_tvm.build.legalizations import legalizations_are_stock
from apollo_tvm.options import Options
from apollo_tvm.torch_backend.devices import Device, device_of
from apollo_tvm.torch_backend.graph_cache import UNFIT, GraphCache, Kept
from apollo_tvm.torch_backend.graph_digest import graph_digest
from apollo_tvm.torch_backend.report import report
from apollo_tvm.torch_backend.steps import Program, UnfitSizes

USERS_RESULTS = "apollo.users_results"  # of a forward graph; those after them are saved for the backward one
_compiling = threading.RLock()


class LazyGraph:
    """Only real tensors tell the layouts in which the forward graph has saved its activations.

    The compiler, which takes seconds and 180 MB, is imported only if the cache lacks the graph.
    """

    def __init__(self, module: Any, options: Options) -> None:
        self._boxed_call = True  # so each activation is freed after its last use
        self._module, self._visible, self._options = module, module.meta.get(USERS_RESULTS), options
        may_keep = options.cache is not False and type(device_of(module.graph.nodes)) is Device
        self._digest = graph_digest(module, self._visible) if may_keep else None
        self._kept: Kept | None = None
        self._programs: dict[str | None, Program] = {}
        """Ours, and PyTorch's for each condition of ours that some call has broken."""

    def __call__(self, arguments: list[Any]) -> Any:
        with torch._C._DisableAutocast():  # its casts are in the graph already
            try:
                return (self._programs.get(None) or self._program(arguments, None))(arguments)
            except UnfitSizes as unfit:
                broken = str(unfit)
            return self._program(arguments, broken)(arguments)

    def _program(self, arguments: Sequence[Any], broken: str | None) -> Program:
        with _compiling:
            if broken not in self._programs:
                self._kept = kept = self._kept or self._compile(arguments)
                self._module = None
                spare = broken and kept.in_torch and kept.in_torch.with_reason(UNFIT, f"{UNFIT}, {broken}")
                self._programs[broken] = spare or kept.ours
                report(self._programs[broken].plan, self._options)
        return self._programs[broken]

    def _compile(self, arguments: Sequence[Any]) -> Kept:
        cache = GraphCache(self._options, self._digest if legalizations_are_stock() else None)
        if kept := cache.get():
            return kept
        from apollo_tvm.torch_backend.retreat import compile_and_keep

        return compile_and_keep(self._module, arguments, self._options, self._visible, cache)
