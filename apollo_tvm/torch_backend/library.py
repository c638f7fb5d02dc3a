"""Leave a matmul or convolution to PyTorch's library where that is measured to be faster."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from apollo_tvm.build.cache import open_cache
from apollo_tvm.build.release import COMPILER
from apollo_tvm.cost.timer import Call, Turn, call_each, in_turns, repeating
from apollo_tvm.frontend.digest import digest
from apollo_tvm.frontend.torch.traced import example, operator_name
from apollo_tvm.options import Options
from apollo_tvm.torch_backend.compiler import LibraryChooser, compile_graph
from apollo_tvm.torch_backend.devices import Device, precisions
from apollo_tvm.torch_backend.layouts import CONVOLUTIONS, PRODUCTS, Layouts
from apollo_tvm.torch_backend.report import LIBRARY
from apollo_tvm.torch_backend.roles import picks
from apollo_tvm.torch_backend.sizes import GraphSizes
from apollo_tvm.torch_backend.strides import dense_strides
from apollo_tvm.torch_backend.torch_calls import with_channels_last
from relay_passes.refusal import Refusal

aten = torch.ops.aten
WORTH_MEASURING = 1 << 25  # multiplications; below this, fusion gains more than the library can
FUSION_GAIN = 1.15  # alone, our kernel is timed without the neighbours that it would absorb
ROUNDS = 5


def library_chooser(options: Options) -> LibraryChooser:
    """Measurements are kept in the cache, so that a second run takes the same kernels."""
    cache, gains = open_cache(options.cache), {}

    def choose(node: Any, sizes: GraphSizes, layouts: Layouts, device: Device) -> Refusal | None:
        if options.library == "never" or operator_name(node.target) not in PRODUCTS:
            return None
        if options.library == "always":
            return Refusal("library", f"{LIBRARY} was asked for")

        def described(source: Any) -> Any:
            if not isinstance(value := example(source), torch.Tensor):
                return sizes.number(value, sizes.typical)
            shape = [sizes.number(length, sizes.typical) for length in value.shape]
            return torch.empty_strided(
                shape, dense_strides(shape, layouts[source]), dtype=value.dtype, device="meta"
            )

        arguments = map_arg(node.args, described)
        if _multiplications(node.target, arguments) < WORTH_MEASURING or not options.measure:
            return None
        facts = [(x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in arguments]
        machine = torch.__version__, torch.get_num_threads(), precisions()
        key = digest(
            [COMPILER, str(device.target(options).spec), repr((node.target, facts, node.kwargs, machine))]
        )
        if key not in gains:
            kept = cache.kernel(key) if cache else None
            gains[key] = float(kept) if kept else _gain(node, arguments, options, device)
            if cache and not kept:
                cache.add_kernel(key, repr(gains[key]).encode())
        faster = gains[key] > FUSION_GAIN
        return (
            Refusal("library", f"{LIBRARY} was measured to be {gains[key]:.2f} times as fast")
            if faster
            else None
        )

    return choose


def _multiplications(target: Any, arguments: Sequence[Any]) -> int:
    if target is aten.convolution_backward.default:
        return int(arguments[0].numel() * math.prod(arguments[2].shape[1:]))
    if target is aten.convolution.default:
        return int(target(*arguments).numel() * math.prod(arguments[1].shape[1:]))
    left, right = arguments[1:3] if target is aten.addmm.default else arguments[:2]
    return int(left.numel() * right.shape[-1])


def _gain(node: Any, described: Sequence[Any], options: Options, device: Device) -> float:
    """Our time over the library's."""
    arguments = [
        torch.ones_like(x, device=device.place) if isinstance(x, torch.Tensor) else x for x in described
    ]
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    ours = compile_graph(
        _alone(node, arguments),
        tensors,
        replace(options, layers=3, measure=False),
        lambda *_: None,
        visible=0,
    )
    library = with_channels_last(node.target) if operator_name(node.target) in CONVOLUTIONS else node.target

    def waited_for(run: Call) -> Turn:
        return repeating(partial(call_each, [(run, ()), (device.wait, ())]))

    runs = lambda: ours(list(tensors)), lambda: library(*arguments, **node.kwargs)
    best = in_turns(list(map(waited_for, runs)), ROUNDS).min(0)
    return float(best[0] / best[1])


def _alone(node: Any, arguments: Sequence[Any]) -> Any:
    """A graph of one operator. Tracing it would set a flag that breaks compiled calls on other threads."""
    graph = torch.fx.Graph()
    operands = [
        graph.placeholder(f"x{n}") if isinstance(x, torch.Tensor) else x for n, x in enumerate(arguments)
    ]
    result = graph.call_function(node.target, tuple(operands), node.kwargs)
    graph.output(
        [graph.call_function(operator.getitem, (result, p.args[1])) for p in picks(node)] or [result]
    )
    module = torch.fx.GraphModule({}, graph)
    FakeTensorProp(module).propagate(*(x for x in arguments if isinstance(x, torch.Tensor)))
    return module
