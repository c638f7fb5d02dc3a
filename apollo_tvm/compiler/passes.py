"""From an imported module to scheduled kernels, as one list of TVM passes."""

from __future__ import annotations

from collections.abc import Callable

import tvm
from tvm import relax

import relay_passes as partition
from apollo_tvm.compiler.fuse import FuseKernels
from apollo_tvm.compiler.legalize import LegalizeOrRefuse
from apollo_tvm.compiler.lines import ClaimLines
from apollo_tvm.compiler.planner import Planners
from apollo_tvm.compiler.scatter import ClaimScatters, InlineScatterFills
from apollo_tvm.options import Options
from apollo_tvm.plan.choices import Site
from apollo_tvm.targets.target import Passes, Target
from relay_passes.prepare.channels_last import ChannelsLast
from relay_passes.prepare.fold_scales import FoldScales
from relay_passes.prepare.inline import InlineFunctions
from relay_passes.prepare.transposed_convolution import ConvolvePhases


def fuse(
    module: tvm.IRModule, target: Target, options: Options, observe: Callable[[Site], None] | None = None
) -> tvm.IRModule:
    """`observe` sees each kernel that could be tuned."""
    return target.run(fusion_passes(target, options, observe), module)


def fusion_passes(target: Target, options: Options, observe: Callable[[Site], None] | None = None) -> Passes:
    backend = partition.Backend(recompute_pays=target.prior().recompute_pays)
    return [
        InlineFunctions(),
        partition.Decompose(),
        partition.Simplify(),
        FoldScales(),
        ConvolvePhases(),
        *target.graph_passes(),
        relax.backend.DispatchSampling(),
        ClaimLines(target),
        relax.backend.DispatchSortScan(),
        ClaimScatters(target),
        LegalizeOrRefuse(),
        InlineScatterFills(),
        ChannelsLast(),
        partition.SeparateOutputs(),
        partition.ExtractSubgraphs(backend),
        partition.Aggregate(backend),
        FuseKernels(target, backend, options.layers, Planners(target, options, observe)),
    ]
