"""Steps that PyTorch runs: its own nodes, and the views in which results are returned."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from apollo_tvm.frontend.torch.graph import operator_name
from apollo_tvm.torch_backend.layouts import CONVOLUTIONS, PRODUCTS, Layouts, channels_last, dense_strides
from apollo_tvm.torch_backend.random import SEED
from apollo_tvm.torch_backend.report import describe_in_torch
from apollo_tvm.torch_backend.roles import Role, Roles
from apollo_tvm.torch_backend.sizes import GraphSizes, Values, example
from apollo_tvm.torch_backend.steps import Action, Step

aten = torch.ops.aten
Fetch = Callable[[list[Any]], Any]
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
        function = _copy_unless_there if name == "copy_" else node.target
        function = torch.randint if node.target is SEED else function  # the same, without boxing
        function = with_channels_last(node.target) if name in CONVOLUTIONS else function

        def at_sizes(values: Values) -> Action:
            call = self._call(
                function, node, {s: self._fetch(s, values, exact) for s in node.all_input_nodes}
            )

            def action(slots: list[Any]) -> None:
                slots[slot] = call(slots)

            return action

        of_numbers = getattr(node.target, "__module__", None) == "_operator"
        why = None if of_numbers or node.target in _BOOKKEEPING else self.roles.refusals.get(node)
        return Step(self._reads(node), [slot], at_sizes, describe_in_torch(node, why) if why else None)

    def of_results(self, output: Any, visible: int | None) -> Step:
        results, slot = output.args[0], self.slots[output]
        shown = len(results) if visible is None else visible

        def at_sizes(values: Values) -> Action:
            fetches = [self._result(result, values, n < shown) for n, result in enumerate(results)]

            def action(slots: list[Any]) -> None:
                slots[slot] = [fetch(slots) for fetch in fetches]

            return action

        return Step(self._reads(output), [slot], at_sizes)

    def _result(self, node: Any, values: Values, exact: bool) -> Fetch:
        """A chain of views of a kernel's result is tried on a tensor without data, and taken in one step."""
        fetch = self._fetch(node, values, exact)
        if not isinstance(node, torch.fx.Node) or self.roles[node] is not Role.VIEW:
            return fetch
        base, value = self.roles.base(node), example(self.roles.base(node))
        if self.roles[base] is not Role.OURS or not isinstance(value, torch.Tensor):
            return fetch
        shape, slot = [self.sizes.number(n, values) for n in value.shape], self.slots[base]
        whole = torch.empty_strided(
            shape, dense_strides(shape, self.layouts[base]), dtype=value.dtype, device="meta"
        )
        view: Any = fetch([*[None] * slot, whole])
        if (
            not isinstance(view, torch.Tensor)
            or view._base is not whole
            or view.dtype is not whole.dtype
            or view.storage_offset()
        ):
            return fetch
        size, strides = tuple(view.shape), view.stride()
        return lambda slots: slots[slot].as_strided(size, strides)

    def _reads(self, node: Any) -> list[int]:
        bases = map(self.roles.base, node.all_input_nodes)
        return [self.slots[base] for base in bases if self.roles[base] is not Role.SIZE]

    def _call(self, function: Callable[..., Any], node: Any, fetches: Mapping[Any, Fetch]) -> Fetch:
        leading = list(itertools.takewhile(lambda each: isinstance(each, torch.fx.Node), node.args))
        rest = node.args[len(leading) :]
        plain = not any(isinstance(leaf, torch.fx.Node) for leaf in tree_leaves(rest)) and not node.kwargs
        if plain and len(leading) in (1, 2):  # `map_arg` takes longer than a view or a skipped copy
            first, last = fetches[leading[0]], fetches[leading[-1]]
            if len(leading) == 1:
                return lambda slots: function(first(slots), *rest)
            return lambda slots: function(first(slots), last(slots), *rest)

        def call(slots: list[Any]) -> Any:
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: fetches[source](slots))
            return function(*args, **kwargs)

        return call

    def _fetch(self, node: Any, values: Values, exact: bool) -> Fetch:
        """`exact` asks for the strides that the node was traced with."""
        if not isinstance(node, torch.fx.Node):
            return lambda _: node
        if self.roles[node] is Role.SIZE:
            number = self.sizes.number(example(node), values)
            return lambda _: number
        if self.roles[node] is Role.VIEW:
            reshapes = operator_name(node.target) in ("view", "_unsafe_view")  # the base may lie otherwise
            fetches = {source: self._fetch(source, values, exact) for source in node.all_input_nodes}
            return self._call(torch.reshape if reshapes else node.target, node, fetches)
        fetch, value = operator.itemgetter(self.slots[node]), example(node)
        if not (exact and isinstance(value, torch.Tensor) and self._may_lie_otherwise(node)):
            return fetch
        shape, strides = (
            [self.sizes.number(n, values) for n in each] for each in (value.shape, value.stride())
        )
        return lambda slots: _with_strides(fetch(slots), tuple(shape), tuple(strides))

    def _may_lie_otherwise(self, node: Any) -> bool:
        value = example(node)
        if value.layout is not torch.strided or not self.sizes.knows((value, value.stride())):
            return False
        return node.op == "call_function" or self.layouts[node] != self.layouts.traced(node)


def _with_strides(x: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    if x.stride() == strides or 0 in strides:
        return x
    if all(n == 1 or have == want for n, have, want in zip(shape, x.stride(), strides, strict=True)):
        return x.as_strided(shape, strides)
    return x.new_empty_strided(shape, strides).copy_(x)


def _copy_unless_there(target: torch.Tensor, source: Any, *options: Any) -> torch.Tensor:
    """A kernel may already have written it in place."""
    if source is target:
        return target
    there = isinstance(source, torch.Tensor) and source.layout is target.layout is torch.strided
    return (
        target
        if there and source.dtype is target.dtype and source.is_set_to(target)
        else target.copy_(source, *options)
    )


def with_channels_last(convolution: Callable[..., Any]) -> Callable[..., Any]:
    """The library keeps its image's layout, and reorders least in this one."""

    def relaid(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.ndim not in (4, 5) or x.stride(1) == 1:
            return x
        return x.new_empty_strided(x.shape, dense_strides(x.shape, channels_last(x.ndim))).copy_(x)

    def backward(gradient: Any, x: Any, weight: Any, *options: Any) -> Any:
        of_image, of_filter, of_bias = convolution(relaid(gradient), relaid(x), weight, *options)
        if of_filter is not None and weight.is_contiguous():
            of_filter = of_filter.contiguous()
        return of_image, of_filter, of_bias

    return (
        (lambda x, *rest: convolution(relaid(x), *rest))
        if convolution is aten.convolution.default
        else backward
    )
