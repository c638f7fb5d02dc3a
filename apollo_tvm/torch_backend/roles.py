"""Decide where each node of a graph runs."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from apollo_tvm.frontend.torch.graph import CONVERTERS
from apollo_tvm.frontend.torch.traced import SYMBOLIC, example, operator_name
from apollo_tvm.torch_backend.sizes import GraphSizes
from relay_passes.refusal import Refusal

_KEEP_STORAGE = ("copy", "slice_scatter", "select_scatter")  # they clone all the memory of their operand
Judge = Callable[[Any], Refusal | None]


class Role(enum.Enum):
    OURS = enum.auto()
    TORCH = enum.auto()
    """Inputs too: whatever PyTorch hands us."""
    VIEW = enum.auto()
    """Never stored. Each reader repeats it: a kernel in its indices, PyTorch on the base tensor."""
    SIZE = enum.auto()


class Roles:
    """`refusals` says why a node that computes something is PyTorch's."""

    def __init__(self, graph: Any, sizes: GraphSizes, device: torch.device, importable: Judge) -> None:
        self._sizes, self._device, self._importable = sizes, device, importable
        self._reads_storage = any("as_strided" in str(node.target) for node in graph.nodes)
        self._roles: dict[Any, Role] = {}
        self._verdicts: dict[str, Refusal | None] = {}
        self.refusals: dict[Any, Refusal] = {}
        for node in graph.nodes:
            self._roles[node] = self._decide(node)

    def __getitem__(self, node: Any) -> Role:
        return self._roles[node]

    def leave_to_torch(self, node: Any, why: Refusal) -> None:
        self._roles |= dict.fromkeys([node, *picks(node)], Role.TORCH)
        self.refusals[node] = why

    def base(self, node: Any) -> Any:
        while self._roles[node] is Role.VIEW:
            node = node.args[0]
        return node

    def _decide(self, node: Any) -> Role:
        if isinstance(example(node), SYMBOLIC) and self._sizes.knows(example(node)):
            return Role.SIZE
        if node.op != "call_function":
            return Role.TORCH
        if node.target is operator.getitem:
            return self._roles[node.args[0]]
        if why := self._unsuitable(node) or self._verdict(node):
            self.refusals[node] = why
            return Role.TORCH
        return Role.VIEW if node.target.is_view or operator_name(node.target) == "_unsafe_view" else Role.OURS

    def _unsuitable(self, node: Any) -> Refusal | None:
        if not isinstance(node.target, torch._ops.OpOverload) or operator_name(node.target) not in CONVERTERS:
            return Refusal("opaque", "there is no importer for it")
        values = tree_leaves([example(each) for each in (node, *node.all_input_nodes)])
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if not tensors or any(example(each) is None for each in node.all_input_nodes):
            return Refusal("opaque", "it was not traced with tensors")
        if any(x.layout is not torch.strided or x.is_nested or x.is_neg() for x in tensors):
            return Refusal("opaque", "it works on a tensor that is not dense")
        if not self._sizes.knows(values):
            return Refusal("opaque", "a size or number depends on the data")
        if self._reads_storage and operator_name(node.target) in _KEEP_STORAGE:
            return Refusal("opaque", "as_strided may read the memory around its result")
        if other := {str(x.device) for x in tensors if x.device != self._device}:
            return Refusal("opaque", f"it works on {min(other)}, and the kernels run on {self._device}")
        return None

    def _verdict(self, node: Any) -> Refusal | None:
        key = signature(node)
        if key not in self._verdicts:
            self._verdicts[key] = self._importable(node)
        return self._verdicts[key]


def picks(node: Any) -> list[Any]:
    """The nodes that take single results out of one with several."""
    return [user for user in node.users if user.target is operator.getitem]


def signature(node: Any) -> str:
    def described(source: Any) -> Any:
        value = example(source)
        return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value

    return repr((node.target, map_arg((node.args, node.kwargs), described)))
