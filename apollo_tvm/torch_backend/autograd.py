"""Have AOTAutograd derive the forward and backward graphs.

Its own cache is not used. Its key lacks some of what a trace depends on, such as which inputs overlap, and a
trace that it returns does not install all of Dynamo's guards again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from apollo_tvm.options import Options
from apollo_tvm.torch_backend.before_autograd import rewrite_before_autograd
from apollo_tvm.torch_backend.decompositions import decompositions
from apollo_tvm.torch_backend.lazy_graph import USERS_RESULTS, LazyGraph
from apollo_tvm.torch_backend.overlap import guarded_against_overlap
from apollo_tvm.torch_backend.padding import mask_position, options_for


def compile_with_autograd(module: Any, examples: Sequence[Any], options: Options) -> Callable[..., Any]:
    updated: list[bool] = []
    mask = mask_position(module, examples, options.skip_padding)

    def forward(graph: Any, _: Any) -> LazyGraph:
        traced = TracingContext.get().fw_metadata
        updated.extend(each.mutates_data for each in traced.input_info)
        traced.bw_donated_idxs = []  # nothing that is saved is overwritten, so `retain_graph` always works
        return LazyGraph(graph, options_for(graph, mask, options))

    rewrite_before_autograd(module)
    derive = aot_autograd(
        fw_compiler=forward,
        bw_compiler=lambda graph, _: LazyGraph(graph, options_for(graph, None, options)),
        partition_fn=_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    compiled = derive(module, examples)
    return guarded_against_overlap(compiled, module, examples, updated, options) if any(updated) else compiled


def _partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[Any, Any]:
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    forward.meta[USERS_RESULTS] = num_fwd_outputs
    return forward, backward
