"""Have AOTAutograd derive the forward and backward graphs, and compile each at its first call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from apollo_tvm.build.memory import resident_bytes, return_freed_memory
from apollo_tvm.options import Options
from apollo_tvm.torch_backend.decompositions import decompositions, rewrite_before_autograd
from apollo_tvm.torch_backend.library import SEPARATE_GRADIENTS
from apollo_tvm.torch_backend.random import SEEDED
from apollo_tvm.torch_backend.report import report
from apollo_tvm.torch_backend.retreat import all_in_torch, compile_what_we_can
from apollo_tvm.torch_backend.steps import Program, UnfitSizes
from relay_passes.refusal import Refusal

_USERS_RESULTS = "apollo.users_results"  # of a forward graph; those after them are saved for the backward one
_compiling = threading.RLock()


def compile_with_autograd(module: Any, examples: Sequence[Any], options: Options) -> Callable[..., Any]:
    rewrite_before_autograd(module)
    return aot_autograd(
        fw_compiler=partial(_compile_later, options),
        partition_fn=_partition,
        decompositions={**decompositions(), **SEEDED, **SEPARATE_GRADIENTS},
        keep_inference_input_mutations=True,
    )(module, examples)


def _partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[Any, Any]:
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    forward.meta[_USERS_RESULTS] = num_fwd_outputs
    return forward, backward


def _compile_later(options: Options, module: Any, _examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
    """Only real tensors tell the layouts in which the forward graph has saved its activations."""
    visible = module.meta.get(_USERS_RESULTS)
    programs: dict[str | None, Program] = {}
    """Ours, and PyTorch's for each condition of ours that some call has broken."""

    def program(arguments: Sequence[Any], broken: str | None) -> Program:
        with _compiling:
            if broken not in programs:
                resident = resident_bytes()
                programs[broken] = (
                    all_in_torch(
                        module, arguments, options, visible, Refusal("opaque", f"at some sizes, {broken}")
                    )
                    if broken
                    else compile_what_we_can(module, arguments, options, visible)
                )
                return_freed_memory(resident)
                report(programs[broken].plan, options)
        return programs[broken]

    def run(arguments: list[Any]) -> Any:
        with torch._C._DisableAutocast():  # its casts are in the graph already
            try:
                return (programs.get(None) or program(arguments, None))(arguments)
            except UnfitSizes as unfit:
                broken = str(unfit)
            return program(arguments, broken)(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]  # so each activation is freed after its last use
    return run
