"""Replay a model's launches as CUDA graphs."""

from __future__ import annotations

import tvm
from tvm import relax

from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.signature import Signature


def can_replay(signature: Signature, plan: Plan) -> bool:
    """TVM's own operators may allocate, or read results on the host, which a graph cannot repeat."""
    lengths = (length for each in signature.inputs for length in each.shape or ())
    varies = (
        (kernel.launch and kernel.launch.sizes) or any(rule.startswith("loop") for rule in kernel.rules)
        for kernel in plan.kernels
    )
    return not plan.fallbacks and not any(varies) and all(isinstance(length, int) for length in lengths)


def CaptureCudaGraphs() -> tvm.transform.Pass:
    """Capture each run of launches that touch only weights and scratch memory.

    A graph fixes its addresses, so launches that read an input or write a result stay outside it.
    """

    def capture(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        # Parameters past `num_input` would count as weights, and be fixed at their first address.
        module = module.clone()
        module["main"] = module["main"].without_attr("num_input")
        with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
            return relax.transform.RewriteCUDAGraph()(module)

    return tvm.transform.module_pass(capture, 0, "CaptureCudaGraphs")
