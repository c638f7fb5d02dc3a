"""Have AOTAutograd derive the forward and backward graphs, or find them in its cache."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config as inductor_config

from apollo_tvm.build.release import COMPILER
from apollo_tvm.options import Options
from apollo_tvm.torch_backend.before_autograd import RULES, rewrite_before_autograd
from apollo_tvm.torch_backend.lazy_graph import USERS_RESULTS, LazyGraph, Request, request


class _Decompositions(UserDict[Any, Callable[..., Any]]):
    """Filled only if a graph is traced, since the table needs the compiler."""

    def __init__(self) -> None:
        pass

    @cached_property
    def data(self) -> dict[Any, Callable[..., Any]]:  # type: ignore[override]
        from apollo_tvm.torch_backend.decompositions import decompositions
        from apollo_tvm.torch_backend.library import SEPARATE_GRADIENTS
        from apollo_tvm.torch_backend.random import SEEDED

        return {**decompositions(), **SEEDED, **SEPARATE_GRADIENTS}


def compile_with_autograd(module: Any, examples: Sequence[Any], options: Options) -> Callable[..., Any]:
    rewrite_before_autograd(module)
    compiler: Callable[..., Any] = partial(LazyGraph, options)
    derive = partial(
        aot_autograd,
        partition_fn=_partition,
        decompositions=_Decompositions(),
        keep_inference_input_mutations=True,
    )
    if options.cache is False or not _says_what_it_computes(module):
        return derive(fw_compiler=compiler)(module, examples)
    with _keeping_traces(options):
        forward, backward = (SerializableAOTDispatchCompiler(LazyGraph, compiler) for _ in range(2))
        return derive(fw_compiler=forward, bw_compiler=backward)(module, examples)


def _says_what_it_computes(module: Any) -> bool:
    """AOTAutograd's key holds neither a constant's values, nor the gradient of a user's own operator."""

    def is_plain(node: Any) -> bool:
        if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return str(node.target).startswith(("aten.", "prims."))
        return node.op not in ("get_attr", "call_module")

    return all(map(is_plain, module.graph.nodes))


@contextmanager
def _keeping_traces(options: Options) -> Iterator[None]:
    """The backward graph is handed over at once, so that the entry is written under these settings."""
    ours = {f"{rule.__module__}.{rule.__name__}": COMPILER for rule in RULES.values()}
    token = request.set(Request(options))
    try:
        with (
            functorch_config.patch(
                bundled_autograd_cache=True, force_non_lazy_backward_lowering=True, donated_buffer=False
            ),
            inductor_config.patch(unsafe_marked_cacheable_functions=ours),
            torch.compiler.config.patch(cache_key_tag=f"{torch.compiler.config.cache_key_tag} {COMPILER}"),
        ):
            yield
    finally:
        request.reset(token)


def _partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[Any, Any]:
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    forward.meta[USERS_RESULTS] = num_fwd_outputs
    return forward, backward
