"""Keep a graph that updates its inputs from running on inputs that overlap otherwise than in its trace.

The graph reads all its inputs before it updates any, unless the trace saw them overlap. Dynamo does not guard
that, so each call looks at the addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Kernel, Operator, Plan
from apollo_tvm.torch_backend.report import report

OVERLAP = "an input that is updated overlaps another, in training or in a way that was not traced"
_REMEMBERED = 64  # sets of addresses
Overlap = tuple[int, int, int]
"""The numbers of two inputs, and the bytes from the start of one to that of the other."""


def guarded_against_overlap(
    compiled: Callable[..., Any],
    eager: Any,
    examples: Sequence[Any],
    updated: Sequence[bool],
    options: Options,
) -> Callable[..., Any]:
    """`updated` has a flag for each input, unless AOTAutograd has merged some that share their storage."""
    tensors = [n for n, each in enumerate(examples) if _has_plain_memory(each)]
    sizes = [n for n, each in enumerate(examples) if isinstance(each, int | torch.SymInt)]
    written = {n for n in tensors if len(updated) != len(examples) or updated[n]}
    storages = {n: examples[n].untyped_storage()._cdata for n in tensors}
    traced = {
        each for each in _overlaps(examples, tensors, written) if storages[each[0]] == storages[each[1]]
    }
    # A backward graph may read a saved input after it was updated under another name.
    trains = torch.is_grad_enabled() and any(examples[n].requires_grad for n in tensors)
    safe: set[tuple[int, ...]] = set()

    @functools.cache
    def say_so() -> None:
        operators = tuple(Operator(n.name, str(n.target), ()) for n in eager.graph.nodes if "call" in n.op)
        report(Plan((Kernel("graph", operators, fallback=OVERLAP),)), options)

    def call(*arguments: Any) -> Any:
        places = (*[arguments[n].data_ptr() for n in tensors], *[arguments[n] for n in sizes])
        if places not in safe:
            if (trains and traced) or _overlaps(arguments, tensors, written) != traced:
                say_so()
                return eager(*arguments)
            if len(safe) >= _REMEMBERED:
                safe.clear()
            safe.add(places)
        return compiled(*arguments)

    return call


def _has_plain_memory(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout is torch.strided and not value.is_nested and torch._C._has_storage(value)


def _overlaps(arguments: Sequence[Any], tensors: Sequence[int], written: set[int]) -> set[Overlap]:
    """The pairs whose spans of memory meet, and of which one is written."""
    found, around = set(), []  # type: ignore[var-annotated]
    for start, end, number in sorted((*_span(arguments[n]), n) for n in tensors if arguments[n].nbytes):
        around = [each for each in around if each[1] > start]
        found |= {(other, number, start - at) for at, _, other in around if written & {other, number}}
        around.append((start, end, number))
    return found


def _span(x: torch.Tensor) -> tuple[int, int]:
    if x.is_contiguous():
        return x.data_ptr(), x.data_ptr() + x.nbytes
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize
