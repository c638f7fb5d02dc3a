"""From an imported module to scheduled kernels, as one list of TVM passes."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial

import tvm
from tvm import relax

import relay_passes as partition
from apollo_tvm.build.memory import forget_expressions
from apollo_tvm.compiler.fuse import FuseKernels
from apollo_tvm.compiler.legalize import LegalizeOrRefuse
from apollo_tvm.compiler.narrowing import NarrowWeights
from apollo_tvm.compiler.parameters import fuse_lifted, lifted_in, unprepared
from apollo_tvm.compiler.planner import Hooks
from apollo_tvm.errors import InputError
from apollo_tvm.frontend.relax.open_sizes import resolve_open_sizes
from apollo_tvm.frontend.sizes.checks import check_sizes
from apollo_tvm.frontend.sizes.noted import NoteSizes
from apollo_tvm.lower.lines import ClaimLines
from apollo_tvm.lower.scatter import ClaimScatters, InlineScatterFills
from apollo_tvm.lower.updates import UpdateInPlace
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import PLAN, Plan
from apollo_tvm.targets import target_of
from apollo_tvm.targets.target import Passes, Target
from relay_passes.bindings import entry_functions, with_variables_apart
from relay_passes.needed.declared import with_padding_declared
from relay_passes.prepare.channels_last import ChannelsLast
from relay_passes.prepare.fold_scales import FoldScales
from relay_passes.prepare.inline import InlineFunctions
from relay_passes.prepare.integer_products import IntegerProducts
from relay_passes.prepare.loop_constants import BindLoopConstants
from relay_passes.prepare.own_decoding import OwnDecoding
from relay_passes.prepare.products_first import ProductsFirst
from relay_passes.prepare.raising import RaiseProducts
from relay_passes.prepare.tied_weights import TieWeights
from relay_passes.prepare.transposed_convolution import ConvolvePhases
from relay_passes.prepare.wide_activations import WideActivations


def fuse(module: tvm.IRModule, target: Target, options: Options, hooks: Hooks | None = None) -> tvm.IRModule:
    """Plan a module's functions, and put the calls of their kernels in their place."""
    lifted, given = lifted_in(module), hooks or Hooks()
    notes = tuple(unprepared(module, lifted))
    for note in notes if options.weights else ():
        warnings.warn(f"weights={options.weights!r} cannot narrow these. {note}", stacklevel=2)
    if any(each.users[1:] for each in lifted):
        target = target_of(target.spec, replace(options, several_plans=True))
    once = Options(1, threads=options.threads, measure=False, skip_work=False)
    fuse_users = partial(_fuse, target=target, options=options, hooks=given)
    fuse_transforms = partial(_fuse, target=target, options=once, hooks=replace(given, site=None))
    fused = fuse_lifted(module, lifted, fuse_users, fuse_transforms) if lifted else fuse_users(module)
    return fused.with_attr(PLAN, replace(Plan.of(fused), notes=notes).to_json()) if notes else fused


def _fuse(module: tvm.IRModule, target: Target, options: Options, hooks: Hooks) -> tvm.IRModule:
    try:
        return target.run(fusion_passes(target, options, hooks), module)
    finally:
        forget_expressions()


def with_sizes_checked(module: tvm.IRModule) -> tvm.IRModule:
    """For a module whose functions are called through TVM, and not through a `Model`."""
    return check_sizes(resolve_open_sizes(with_variables_apart(module)))


def fusion_passes(target: Target, options: Options, hooks: Hooks | None = None) -> Passes:
    return [
        *([DeclarePadding(options.skip_padding)] if options.skip_padding is not None else []),
        *preparing_passes(target, options.weights),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
        FuseKernels(target, options, hooks),
    ]


def DeclarePadding(mask: str) -> tvm.transform.Pass:
    """Mark the results of each function that has an input of this name."""

    def declare(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        inputs = {
            name.name_hint: [str(x.name) for x in each.params] for name, each in entry_functions(module)
        }
        if not (takers := [name for name, own in inputs.items() if mask in own]):
            known = ", ".join(inputs.get("main") or dict.fromkeys(x for own in inputs.values() for x in own))
            raise InputError(f"skip_padding names {mask!r}, but the inputs are {known}")
        for name in takers:
            module = with_padding_declared(module, name, inputs[name].index(mask))
        return module

    return tvm.transform.module_pass(declare, 0, "DeclarePadding")


def preparing_passes(target: Target, weights: str | None = None) -> Passes:
    """Rewrite the graph, and leave each operator as a primitive that `relay_passes.graph` can read."""
    return [
        InlineFunctions(),
        NoteSizes(),
        *[WideActivations()] * (not target.multiplies_halves),
        partition.Decompose(),
        partition.Simplify(),
        BindLoopConstants(),
        RaiseProducts(),
        ConvolvePhases(),
        IntegerProducts(target.activation_type, target.multiplies_pairs),
        FoldScales(),
        ProductsFirst(),
        TieWeights(),
        *([NarrowWeights(weights)] if weights else []),
        OwnDecoding(),
        *target.graph_passes(),
        relax.backend.DispatchSampling(),
        ClaimLines(target),
        relax.backend.DispatchSortScan(),
        UpdateInPlace(target),
        ClaimScatters(target),
        LegalizeOrRefuse(),
        InlineScatterFills(),
        ChannelsLast(),
        partition.SeparateOutputs(),
    ]
