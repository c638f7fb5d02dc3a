"""Steps that launch kernels, and that make their operands dense."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from apollo_tvm.runtime.plan import Kernel
from apollo_tvm.runtime.requirements import Formula
from apollo_tvm.torch_backend.steps import Action, Setting, Step
from apollo_tvm.torch_backend.strides import Order, dense_strides

_PLAIN = torch.Tensor, torch.nn.Parameter


@dataclass(frozen=True)
class Result:
    slot: int
    dtype: torch.dtype
    shape: Sequence[Formula]
    order: Order


@dataclass(frozen=True)
class SlottedLaunch:
    """A launch of the plan, with the slots of its tensors."""

    kernel: Kernel
    sizes: Sequence[Formula]
    inputs: Sequence[int]
    elements: Sequence[Formula]
    """Of each input."""
    results: Sequence[Result]
    may_overwrite: Sequence[tuple[int, int]]
    """The slots of an input, and of a result that may take its memory."""
    overwrites: dict[int, int] = field(default_factory=dict)
    """For a result, the input whose memory it takes."""

    @property
    def reads(self) -> list[int]:
        return [*self.inputs, *self.overwrites.values()]

    def as_step(self) -> Step:
        return Step(self.reads, [each.slot for each in self.results], self, self.kernel)

    def at(self, setting: Setting) -> Action:
        function, numbers = setting.kernels[self.kernel.name], setting.lengths(self.sizes)
        tensors, overwrites = [*self.inputs, *(r.slot for r in self.results)], list(self.overwrites.items())
        empty = [at for at, count in enumerate(setting.lengths(self.elements)) if not count]
        fresh = []
        for each in (each for each in self.results if each.slot not in self.overwrites):
            shape = setting.lengths(each.shape)
            fresh.append(
                (each.slot, setting.device.allocator(shape, dense_strides(shape, each.order), each.dtype))
            )

        def action(slots: list[Any]) -> None:
            for slot, allocate in fresh:
                slots[slot] = allocate()
            for slot, source in overwrites:
                slots[slot] = slots[source]
            operands = [slots[slot] for slot in tensors]
            for at in empty:  # it has no address, and a gather's idle lanes read element 0
                operands[at] = operands[at].new_zeros(1)
            function(*numbers, *operands)

        return action


@dataclass(frozen=True)
class Given:
    """A tensor from PyTorch: where it is, and where and how kernels read it."""

    name: str
    shape: Sequence[Any]
    dtype: torch.dtype
    source: int
    slot: int
    order: Order


@dataclass(frozen=True)
class MakeDense:
    """A kernel sees only an address, so a tensor from PyTorch is copied unless it is just as was planned."""

    given: Sequence[Given]

    def as_step(self) -> Step:
        return Step([each.source for each in self.given], [each.slot for each in self.given], self)

    def at(self, setting: Setting) -> Action:
        alignment, place = setting.device.alignment, setting.device.place
        shapes = [(each, setting.numbers(each.shape)) for each in self.given]
        plans = [(each, shape, dense_strides(shape, each.order), each.dtype) for each, shape in shapes]

        sources, targets = [each.source for each in self.given], [each.slot for each in self.given]
        fitted: list[Any] = []  # PyTorch's own comparison with the last tensors that needed no copy

        def action(slots: list[Any]) -> None:
            tensors = [slots[source] for source in sources]
            if fitted and fitted[0].check(*tensors):
                addresses = list(map(torch.Tensor.data_ptr, tensors))
                if all(addresses) and math.gcd(*addresses) % alignment == 0:
                    for slot, x in zip(targets, tensors, strict=True):
                        slots[slot] = x
                    return
            one_by_one(slots)
            if all(slots[slot] is x and type(x) in _PLAIN for slot, x in zip(targets, tensors, strict=True)):
                fitted[:] = [TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)]

        def one_by_one(slots: list[Any]) -> None:
            for each, shape, planned, dtype in plans:
                x = slots[each.source]
                if x.shape != shape:
                    raise RuntimeError(
                        f"{each.name} has the shape {tuple(x.shape)}, but was traced with {shape}"
                    )
                dense = x.stride() == planned or x.permute(each.order).is_contiguous()
                address = x.data_ptr()  # null for autograd's zeros, which have no memory
                if not (dense and address and address % alignment == 0 and x.dtype is dtype) or x.is_neg():
                    x = torch.empty_strided(shape, planned, dtype=dtype, device=place).copy_(x)
                slots[each.slot] = x

        return action
