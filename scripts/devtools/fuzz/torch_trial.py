"""Run a function under `torch.compile`, forward and backward, and judge it by eager mode."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from apollo_tvm.runtime.plan import Plan
from apollo_tvm.torch_backend.retreat import FAILED
from devtools.fuzz.findings import IN_TORCH, RIGHT, UNTESTED, WRONG, Failure

_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float64: 1e-9}  # relative; otherwise 1e-4
Call = tuple[Sequence[Any], dict[str, Any]]


def judge(
    function: Callable[..., Any], calls: Sequence[Call], dynamic: bool | None, **options: Any
) -> str | Failure:
    """`UNTESTED` is what eager mode refuses, and what `torch.compile` gets wrong with no back end at all."""
    plans: list[Plan] = []
    options |= {"library": "never", "cache": False, "on_plan": plans.append}
    with warnings.catch_warnings(), mock.patch.object(logging.getLogger("apollo_tvm"), "disabled", True):
        warnings.simplefilter("ignore")
        try:
            state = torch.get_rng_state()
            wanted = [_observe(function, call) for call in calls]
        except Exception:  # a sample or a generated program may be invalid
            return UNTESTED
        is_random = not torch.equal(state, torch.get_rng_state())

        def fault(**compiling: Any) -> Failure | None:
            torch.compiler.reset()
            compiled = torch.compile(
                lambda *args, **kwargs: function(*args, **kwargs), dynamic=dynamic, **compiling
            )
            for number, (call, want) in enumerate(zip(calls, wanted, strict=True)):
                try:
                    got = _observe(compiled, call)
                except Exception as error:  # any exception is a finding
                    return Failure.of(error)
                if difference := _difference(
                    got, want, is_random, partial(_observe, function, call, wide=True)
                ):
                    return Failure(WRONG, f"call {number}: {difference}")
            return None

        if failure := fault(backend="apollo", options=options):
            return UNTESTED if fault(backend="aot_eager") else failure
    reasons = [f"{kernel.name}: {kernel.fallback}" for plan in plans for kernel in plan.fallbacks]
    if failed := [reason for reason in reasons if FAILED in reason]:
        return Failure("internal error", failed[0])
    return IN_TORCH if reasons or not plans else RIGHT


def _observe(function: Callable[..., Any], call: Call, wide: bool = False) -> list[Any]:
    """The results, then the arguments after the call, and then their gradients."""

    def fresh(x: torch.Tensor) -> torch.Tensor:
        copy = x.detach().clone()
        if x.layout is torch.strided and 0 not in x.stride():
            copy = x.new_empty_strided(x.shape, x.stride()).copy_(x.detach())
        return (copy.double() if wide and x.is_floating_point() else copy).requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, fresh, call)
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    results = tree_leaves(function(*args, **kwargs))
    sources = [x for x in given if x.requires_grad]
    sinks = [
        y for y in results if isinstance(y, torch.Tensor) and y.requires_grad and y.layout is torch.strided
    ]
    if not sources or not sinks:
        return [*results, *given]
    weights = [(torch.arange(y.numel()) % 5 / 4 - 0.75).view(y.shape).to(y.dtype) for y in sinks]
    return [*results, *given, *torch.autograd.grad(sinks, sources, weights, materialize_grads=True)]


def _difference(
    got: list[Any], want: list[Any], is_random: bool, in_float64: Callable[[], list[Any]]
) -> str | None:
    """An element is right if it is near eager mode's, or near to what eager mode gives in float64."""
    if len(got) != len(want):
        return f"there are {len(got)} values, not {len(want)}"
    for number, (ours, eager) in enumerate(zip(got, want, strict=True)):
        if not (isinstance(ours, torch.Tensor) and isinstance(eager, torch.Tensor)):
            ours, eager = (
                torch.tensor(x if isinstance(x, int | float | complex) else hash(str(x)))
                for x in (ours, eager)
            )
        if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
            return f"value {number} is {ours.dtype}{list(ours.shape)}, not {eager.dtype}{list(eager.shape)}"
        ours, eager = ours.detach().to_dense(), eager.detach().to_dense()
        wrong = torch.zeros((), dtype=torch.bool) if is_random else ~_near(ours, eager, 0)
        if wrong.any() and eager.is_floating_point():
            try:
                exact = in_float64()[number].detach().to_dense()
            except RuntimeError:  # it mixes in a float32 tensor of its own
                exact = eager
            noise = (eager - exact).abs().nan_to_num(0, 0, 0).max().item()
            wrong &= ~_near(ours, exact, 4 * noise)
        if wrong.any():
            first = f"{ours[wrong][0].item()}, not {eager[wrong][0].item()}"
            return f"value {number} is wrong in {wrong.sum()} of {wrong.numel()} elements: {first}"
    return None


def _near(ours: torch.Tensor, other: torch.Tensor, noise: float) -> torch.Tensor:
    if not (ours.is_floating_point() or ours.is_complex()) or not ours.numel():
        return ours == other
    tolerance, wide = (
        _TOLERANCE.get(ours.dtype, 1e-4),
        torch.complex128 if ours.is_complex() else torch.float64,
    )
    ours, other = ours.to(wide), other.to(wide)
    typical = max(other.abs().nan_to_num(0, 0, 0).median().item(), 1)
    return torch.isclose(ours, other, tolerance, tolerance / 5 * typical + noise, equal_nan=True)
