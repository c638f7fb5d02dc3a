"""The order in memory of each stored tensor's axes. Inside a segment only values matter."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from apollo_tvm.frontend.torch.traced import example, expression, operator_name
from apollo_tvm.torch_backend.roles import Role, Roles
from apollo_tvm.torch_backend.sizes import GraphSizes
from apollo_tvm.torch_backend.strides import Order, channels_last

CONVOLUTIONS = ("convolution", "convolution_backward")
PRODUCTS = (*CONVOLUTIONS, "mm", "bmm", "addmm")


def order_of(shape: Sequence[Any], strides: Sequence[int]) -> Order:
    """An axis of length 1, or one that is broadcast, has no order of its own and keeps its place."""
    moving = [axis for axis, stride in enumerate(strides) if stride and expression(shape[axis]) != 1]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in moving else axis for axis in range(len(strides)))


class Layouts:
    """Images go from one convolution to the next with channels last. All else is laid out as in PyTorch."""

    def __init__(
        self, graph: Any, roles: Roles, sizes: GraphSizes, arguments: Mapping[Any, Any], visible: int | None
    ) -> None:
        self._sizes, self._roles = sizes, roles
        dense = (
            (n, x) for n, x in arguments.items() if isinstance(x, torch.Tensor) and x.layout is torch.strided
        )
        self._given = {
            node: order_of(example(node).shape, x.stride()) for node, x in dense if not x.is_nested
        }
        self._images: set[Any] = set()
        for node in graph.nodes:
            if self._is_image(node):
                self._images.add(node)
        self._results = graph.output_node().args[0][:visible]
        self._shown = {roles.base(node) for node in self._results if isinstance(node, torch.fx.Node)}

    def __getitem__(self, node: Any) -> Order:
        if node in self._given:
            return self._given[node]
        if node in self._images and not (self._roles[node] is Role.OURS and self._is_shown(node)):
            return channels_last(example(node).ndim)
        return self.traced(node)

    def traced(self, node: Any) -> Order:
        value, sizes = example(node), self._sizes
        if not sizes.knows(value.stride()):
            return tuple(range(value.ndim))
        return order_of(value.shape, [sizes.number(stride, sizes.typical) for stride in value.stride()])

    def _is_shown(self, node: Any) -> bool:
        """Whether the user, or an operator of PyTorch that may depend on strides, gets it."""
        readers = (
            user for user in node.users if user.op == "call_function" and self._roles[user] is Role.TORCH
        )
        return node in self._shown or any(operator_name(user.target) not in CONVOLUTIONS for user in readers)

    def _is_image(self, node: Any) -> bool:
        value = example(node)
        if (
            not isinstance(value, torch.Tensor)
            or value.ndim not in (4, 5)
            or value.layout is not torch.strided
        ):
            return False
        if node in self._given:
            return self[node] == channels_last(value.ndim)
        maker = node.args[0] if node.target is operator.getitem else node
        if operator_name(maker.target) in CONVOLUTIONS:
            return maker is node or node.args[1] == 0
        sources = (example(source) for source in maker.all_input_nodes if source in self._images)
        return self._roles[node] is not Role.TORCH and any(source.ndim == value.ndim for source in sources)
