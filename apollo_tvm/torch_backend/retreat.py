"""What we fail to compile runs in PyTorch, and the plan and the log say why."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from apollo_tvm.build.memory import resident_bytes, return_freed_memory
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.errors import InputError
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.torch_backend.compiler import compile_graph
from apollo_tvm.torch_backend.devices import Device
from apollo_tvm.torch_backend.graph_cache import UNFIT, GraphCache, Kept
from apollo_tvm.torch_backend.importer import import_alone, try_import
from apollo_tvm.torch_backend.library import library_chooser
from apollo_tvm.torch_backend.openmp import Linked
from apollo_tvm.torch_backend.report import LIBRARY
from apollo_tvm.torch_backend.sizes import GraphSizes
from apollo_tvm.torch_backend.steps import Program
from relay_passes.needed.runs import SKIPPED
from relay_passes.refusal import Refusal

FAILED = "apollo-tvm failed on it"  # how the reason starts when a fallback is a fault of ours
_NOT_OURS = (InputError, MemoryError, OSError)
_log = logging.getLogger("apollo_tvm")


def compile_and_keep(
    module: Any, arguments: Sequence[Any], options: Options, visible: int | None, cache: GraphCache
) -> Kept:
    """A failure of ours is not kept: it may have been the machine's."""
    given, resident = (module, arguments, options, visible), resident_bytes()
    ours = compile_what_we_can(*given)
    if visible is None and options.library == "measured" and _is_cut_by_the_library(ours, arguments):
        whole = compile_what_we_can(module, arguments, replace(options, library="never"), visible)
        ours = whole if SKIPPED in whole.plan.skipped else ours
    kept = Kept(ours, all_in_torch(*given, Refusal("opaque", UNFIT)) if ours.slacks else None)
    has_failed = any(str(each.fallback).startswith(FAILED) for each in ours.plan.fallbacks)
    if not has_failed and (isinstance(ours.kernels, Linked) or not ours.kernels):
        cache.add(kept)
    return_freed_memory(resident)
    return kept


def _is_cut_by_the_library(program: Program, arguments: Sequence[Any]) -> bool:
    """Whether a batch's padding might be skipped if we ran every product, which would gain far more."""
    batches = (x for x in arguments if isinstance(x, torch.Tensor) and x.ndim == 2 and len(x) > 1)
    has_mask = any(not each.is_floating_point() for each in batches)
    return has_mask and any(LIBRARY in str(each.fallback) for each in program.plan.fallbacks)


def compile_what_we_can(
    module: Any, arguments: Sequence[Any], options: Options, visible: int | None
) -> Program:
    """The whole graph; or else all but the operators that fail alone; or else nothing."""
    attempt = partial(compile_graph, module, arguments, options, library_chooser(options), visible)
    for judge in ({}, {"judge": partial(_try_compiling, options)}):
        try:
            return attempt(**judge)
        except _NOT_OURS:
            raise
        except Exception as error:  # whatever it is, PyTorch can run the graph
            why = _failure(error)
    return all_in_torch(module, arguments, options, visible, why)


def all_in_torch(
    module: Any, arguments: Sequence[Any], options: Options, visible: int | None, why: Refusal
) -> Program:
    return compile_graph(module, arguments, options, lambda *_: None, visible, lambda *_: why)


def _try_compiling(options: Options, sizes: GraphSizes, device: Device, node: Any) -> Refusal | None:
    try:
        if why := try_import(sizes, node):
            return why
        target = device.target(options)
        fused = fuse(import_alone(sizes, node), target, replace(options, skip_padding=None))
        if fallbacks := Plan.of(fused).fallbacks:
            return Refusal("opaque", f"no kernel can be made of it: {fallbacks[0].fallback}")
        device.load(fused, target, None)
    except _NOT_OURS:
        raise
    except Exception as error:  # as above
        return _failure(error)
    return None


def _failure(error: Exception) -> Refusal:
    _log.debug("compiling failed", exc_info=error)
    first_line = str(error).strip().partition("\n")[0]
    return Refusal("opaque", f"{FAILED} ({type(error).__name__}: {first_line})")
