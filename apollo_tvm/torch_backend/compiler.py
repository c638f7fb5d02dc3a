"""From an ATen graph to a program: roles, segments, the fusion passes, and then steps."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import tvm

from apollo_tvm.build.cache import open_cache
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.sizes.conditions import uncertain_conditions
from apollo_tvm.frontend.torch.traced import example
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.torch_backend.devices import Device, device_of
from apollo_tvm.torch_backend.importer import import_segments, try_import
from apollo_tvm.torch_backend.kernel_steps import steps_of
from apollo_tvm.torch_backend.launches import Given, MakeDense, SlottedLaunch
from apollo_tvm.torch_backend.layouts import Layouts
from apollo_tvm.torch_backend.roles import Role, Roles
from apollo_tvm.torch_backend.segments import Segment, cut, donations
from apollo_tvm.torch_backend.sizes import GraphSizes, shape_of_node
from apollo_tvm.torch_backend.steps import Program, Step
from apollo_tvm.torch_backend.torch_steps import TorchSteps
from relay_passes.bindings import entry_functions
from relay_passes.needed.declared import with_padding_declared
from relay_passes.refusal import Refusal

LibraryChooser = Callable[[Any, GraphSizes, Layouts, Device], Refusal | None]


def compile_graph(
    module: Any,
    arguments: Sequence[Any],
    options: Options,
    library: LibraryChooser,
    visible: int | None = None,
    judge: Callable[[GraphSizes, Device, Any], Refusal | None] = lambda sizes, _, node: try_import(
        sizes, node
    ),
) -> Program:
    """Results after the first `visible` may have any strides. `judge` says why a node is left to PyTorch."""
    graph = module.graph
    placeholders = list(graph.find_nodes(op="placeholder"))
    sizes, device = GraphSizes(placeholders, arguments), device_of(graph.nodes)
    roles = Roles(graph, sizes, device.place, partial(judge, sizes, device))
    layouts = Layouts(graph, roles, sizes, dict(zip(placeholders, arguments, strict=True)), visible)
    for node in graph.nodes:
        if roles[node] is Role.OURS and (why := library(node, sizes, layouts, device)):
            roles.leave_to_torch(node, why)
    parts = cut(graph, roles)
    segments = {f"segment{n}": part for n, part in enumerate(parts) if isinstance(part, Segment)}
    imported = import_segments(segments, sizes, layouts.__getitem__, donations(graph, parts, roles))
    conditions = [
        c for _, each in entry_functions(imported) for c in uncertain_conditions(imported, each.body)
    ]
    target = device.target(options)
    imported = _with_padding_declared(imported, segments, graph, options.skip_padding)
    fused = fuse(imported, target, replace(options, skip_padding=None))

    slots = _Slots(module, placeholders, device)
    in_torch = TorchSteps(slots.of, roles, layouts, sizes)
    launches = dict(_launches(fused, segments, slots, roles, layouts, sizes))
    items = [item for part in parts for item in launches.get(part) or [in_torch.of_node(part)]]
    items.append(in_torch.of_results(graph.output_node(), visible))
    fused = _update_in_place(fused, graph, items, slots, layouts)

    cache = open_cache(options.cache)
    kernels = device.load(fused, target, cache) if segments else {}
    if cache:
        cache.evict()
    steps = [item.as_step() if isinstance(item, SlottedLaunch) else item for item in items]
    result, slacks = slots.of[graph.output_node()], sizes.slacks(conditions)
    return Program(steps, slots.initial, result, sizes.sources, device, kernels, slacks)


def _with_padding_declared(
    module: tvm.IRModule, segments: dict[str, Segment], graph: Any, mask: str | None
) -> tvm.IRModule:
    """Only the graph's own results may lose their padded rows, and not what PyTorch goes on with."""
    for name, segment in segments.items():
        inputs, own = [each.name for each in segment.inputs], set(segment.nodes)
        results = [
            n for n, each in enumerate(segment.outputs) if set(each.users) - own == {graph.output_node()}
        ]
        if mask in inputs and results:
            module = with_padding_declared(module, name, 1 + inputs.index(mask), results)
    return module


class _Slots:
    def __init__(self, module: Any, placeholders: Sequence[Any], device: Device) -> None:
        nodes = list(dict.fromkeys([*placeholders, *module.graph.nodes]))
        self.of = {node: slot for slot, node in enumerate(nodes)}
        self.initial = [operator.attrgetter(n.target)(module) if n.op == "get_attr" else None for n in nodes]
        self.dense: dict[Any, int] = {}
        """For a tensor from PyTorch, the slot that kernels read it from."""
        self._place = device.place

    def new(self, constant: Any = None) -> int:
        self.initial.append(None if constant is None else constant.to(self._place))
        return len(self.initial) - 1


def _launches(
    fused: tvm.IRModule,
    segments: dict[str, Segment],
    slots: _Slots,
    roles: Roles,
    layouts: Layouts,
    sizes: GraphSizes,
) -> Iterator[tuple[Segment, list[SlottedLaunch | Step]]]:
    given = dict.fromkeys(
        n for segment in segments.values() for n in segment.inputs if roles[n] is Role.TORCH
    )
    slots.dense = {node: slots.new() for node in given}
    planned = Plan.of(fused)
    if planned.fallbacks:
        first = planned.fallbacks[0]
        raise ModelError(f"cannot make a kernel of {first.operators[0].name}: {first.fallback}")
    kernels, found = iter(planned.kernels), {}
    for name, function in entry_functions(fused):  # the plan's order
        segment = segments[name.name_hint]
        inputs = [slots.dense.get(node, slots.of[node]) for node in segment.inputs]
        outputs = [(slots.of[node], layouts[node]) for node in segment.outputs]
        found[segment] = steps_of(function, inputs, outputs, kernels, slots.new, sizes.formula)
    waiting = {
        slot: Given(n.name, shape_of_node(n), example(n).dtype, slots.of[n], slot, layouts[n])
        for n, slot in slots.dense.items()
    }
    for segment in segments.values():
        items: list[SlottedLaunch | Step] = []
        for launch in found[segment]:
            if first_read := [waiting.pop(slot) for slot in launch.reads if slot in waiting]:
                items.append(MakeDense(first_read).as_step())
            items.append(launch)
        yield segment, items


def _update_in_place(
    fused: tvm.IRModule, graph: Any, items: Sequence[SlottedLaunch | Step], slots: _Slots, layouts: Layouts
) -> tvm.IRModule:
    """Where the graph ends with `input.copy_(result)`, have the kernel write the result over the input."""
    launches = [item for item in items if isinstance(item, SlottedLaunch)]
    last_reader = {slot: launch for launch in launches for slot in launch.reads}
    read_by_torch = Counter(slot for item in items if isinstance(item, Step) for slot in item.reads)
    changed = set()
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, source = node.args[:2]
        old, new = slots.dense.get(target, -1), slots.of.get(source, -1)
        launch = last_reader.get(old)
        if launch is None or (old, new) not in launch.may_overwrite or layouts[target] != layouts[source]:
            continue
        if read_by_torch[new] == 1 and read_by_torch[slots.of[target]] == 2:  # this copy, and the dense step
            launch.overwrites[new] = old
            changed.add(launch.kernel.name)
    fused = fused.clone()
    for name in changed:
        fused[name] = fused[name].without_attr("tirx.noalias")
    return fused
