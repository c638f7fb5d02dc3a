"""Steps that PyTorch runs: its own nodes, and the views in which results are returned."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_arg

from apollo_tvm.frontend.torch.traced import example, operator_name
from apollo_tvm.runtime.plan import Kernel, Operator
from apollo_tvm.torch_backend.fetches import Called, Fill, Fixed, InSlot, Listed, Source, ViewOfResult
from apollo_tvm.torch_backend.layouts import CONVOLUTIONS, PRODUCTS, Layouts
from apollo_tvm.torch_backend.random import SEED
from apollo_tvm.torch_backend.roles import Role, Roles
from apollo_tvm.torch_backend.sizes import GraphSizes, detached, shape_of_node
from apollo_tvm.torch_backend.steps import Step
from apollo_tvm.torch_backend.torch_calls import copy_unless_there, with_channels_last
from relay_passes.refusal import Refusal

aten = torch.ops.aten
_ANY_STRIDES = (*PRODUCTS, "copy_")
_BOOKKEEPING = (SEED, aten.copy_.default, aten._assert_scalar.default)


@dataclass(frozen=True)
class TorchSteps:
    slots: Mapping[Any, int]
    roles: Roles
    layouts: Layouts
    sizes: GraphSizes

    def of_node(self, node: Any) -> Step:
        name, slot = operator_name(node.target), self.slots[node]
        exact = name not in _ANY_STRIDES and node.target is not operator.getitem
        function = copy_unless_there if name == "copy_" else node.target
        function = torch.randint if node.target is SEED else function  # the same, without boxing
        function = with_channels_last(node.target) if name in CONVOLUTIONS else function

        call = self._call(function, node, exact)
        of_numbers = getattr(node.target, "__module__", None) == "_operator"
        why = None if of_numbers or node.target in _BOOKKEEPING else self.roles.refusals.get(node)
        return Step(
            self._reads(node), [slot], Fill(slot, call), describe_in_torch(node, why) if why else None
        )

    def of_results(self, output: Any, visible: int | None) -> Step:
        results, slot = output.args[0], self.slots[output]
        shown = len(results) if visible is None else visible

        listed = Listed([self._result(result, n < shown) for n, result in enumerate(results)])
        return Step(self._reads(output), [slot], Fill(slot, listed))

    def _result(self, node: Any, exact: bool) -> Source:
        source = self._source(node, exact)
        if not isinstance(node, torch.fx.Node) or self.roles[node] is not Role.VIEW:
            return source
        base, value = self.roles.base(node), example(self.roles.base(node))
        if self.roles[base] is not Role.OURS or not isinstance(value, torch.Tensor):
            return source
        return ViewOfResult(source, self.slots[base], shape_of_node(base), self.layouts[base], value.dtype)

    def _reads(self, node: Any) -> list[int]:
        bases = map(self.roles.base, node.all_input_nodes)
        return [self.slots[base] for base in bases if self.roles[base] is not Role.SIZE]

    def _call(self, function: Callable[..., Any], node: Any, exact: bool) -> Source:
        sources = {each: self._source(each, exact) for each in node.all_input_nodes}
        return Called(function, *map_arg((node.args, node.kwargs), sources.__getitem__))

    def _source(self, node: Any, exact: bool) -> Source:
        """`exact` asks for the strides that the node was traced with."""
        if not isinstance(node, torch.fx.Node):
            return Fixed(node)
        if self.roles[node] is Role.SIZE:
            return Fixed(detached(example(node)))
        if self.roles[node] is Role.VIEW:
            reshapes = operator_name(node.target) in ("view", "_unsafe_view")  # the base may lie otherwise
            return self._call(torch.reshape if reshapes else node.target, node, exact)
        if not (exact and isinstance(value := example(node), torch.Tensor) and self._may_lie_otherwise(node)):
            return InSlot(self.slots[node])
        return InSlot(self.slots[node], shape_of_node(node), tuple(map(detached, value.stride())))

    def _may_lie_otherwise(self, node: Any) -> bool:
        value = example(node)
        if value.layout is not torch.strided or not self.sizes.knows((value, value.stride())):
            return False
        return node.op == "call_function" or self.layouts[node] != self.layouts.traced(node)


def describe_in_torch(node: Any, why: Refusal) -> Kernel:
    name = operator_name(node.target)
    operator = Operator(node.name, name, tuple(source.name for source in node.all_input_nodes))
    return Kernel(name, (operator,), outputs=(node.name,), fallback=why.detail)
