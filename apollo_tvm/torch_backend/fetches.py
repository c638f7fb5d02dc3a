"""How a step of PyTorch's comes by its operands: from slots, through views, with the strides it expects."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from apollo_tvm.torch_backend.steps import Action, Setting
from apollo_tvm.torch_backend.strides import Order, dense_strides

Fetch = Callable[[list[Any]], Any]


class Source(ABC):
    @abstractmethod
    def at(self, setting: Setting) -> Fetch: ...


@dataclass(frozen=True, eq=False)
class Fixed(Source):
    """A constant, or a number that follows from the sizes."""

    value: Any

    def at(self, setting: Setting) -> Fetch:
        (value,) = setting.numbers([self.value])
        return lambda _: value


@dataclass(frozen=True, eq=False)
class InSlot(Source):
    slot: int
    shape: Sequence[Any] = ()
    strides: Sequence[Any] | None = None
    """That it must have."""

    def at(self, setting: Setting) -> Fetch:
        fetch = operator.itemgetter(self.slot)
        if self.strides is None:
            return fetch
        shape, strides = setting.numbers(self.shape), setting.numbers(self.strides)
        return lambda slots: _with_strides(fetch(slots), shape, strides)


@dataclass(frozen=True, eq=False)
class Called(Source):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def at(self, setting: Setting) -> Fetch:
        function, operands = self.function, (self.args, self.kwargs)
        fetches = {leaf: leaf.at(setting) for leaf in tree_leaves(operands) if isinstance(leaf, Source)}
        leading = list(itertools.takewhile(lambda each: isinstance(each, Source), self.args))
        rest = self.args[len(leading) :]
        plain = not any(isinstance(leaf, Source) for leaf in tree_leaves(rest)) and not self.kwargs
        if plain and len(leading) in (1, 2):  # `map_aggregate` takes longer than a view or a skipped copy
            first, last = fetches[leading[0]], fetches[leading[-1]]
            if len(leading) == 1:
                return lambda slots: function(first(slots), *rest)
            return lambda slots: function(first(slots), last(slots), *rest)

        def call(slots: list[Any]) -> Any:
            args, kwargs = map_aggregate(
                operands, lambda x: fetches[x](slots) if isinstance(x, Source) else x
            )
            return function(*args, **kwargs)

        return call


@dataclass(frozen=True, eq=False)
class ViewOfResult(Source):
    """A chain of views of a kernel's result is tried on a tensor without data, and taken in one step."""

    views: Source
    slot: int
    shape: Sequence[Any]
    order: Order
    dtype: torch.dtype

    def at(self, setting: Setting) -> Fetch:
        fetch, shape, slot = self.views.at(setting), setting.numbers(self.shape), self.slot
        whole = torch.empty_strided(shape, dense_strides(shape, self.order), dtype=self.dtype, device="meta")
        view: Any = fetch([*[None] * slot, whole])
        is_plain = isinstance(view, torch.Tensor) and view._base is whole and view.dtype is whole.dtype
        if not is_plain or view.storage_offset():
            return fetch
        size, strides = tuple(view.shape), view.stride()
        return lambda slots: slots[slot].as_strided(size, strides)


@dataclass(frozen=True, eq=False)
class Listed(Source):
    items: Sequence[Source]

    def at(self, setting: Setting) -> Fetch:
        fetches = [each.at(setting) for each in self.items]
        return lambda slots: [fetch(slots) for fetch in fetches]


@dataclass(frozen=True)
class Fill:
    slot: int
    source: Source

    def at(self, setting: Setting) -> Action:
        slot, fetch = self.slot, self.source.at(setting)

        def action(slots: list[Any]) -> None:
            slots[slot] = fetch(slots)

        return action


def _with_strides(x: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    if x.stride() == strides or 0 in strides:
        return x
    if all(n == 1 or have == want for n, have, want in zip(shape, x.stride(), strides, strict=True)):
        return x.as_strided(shape, strides)
    return x.new_empty_strided(shape, strides).copy_(x)
