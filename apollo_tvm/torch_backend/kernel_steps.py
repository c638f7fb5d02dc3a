"""Turn a launch list into steps on the slots that hold PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tvm import relax

from apollo_tvm.build.launch_list import LaunchList
from apollo_tvm.frontend.sizes.lengths import shape_of
from apollo_tvm.runtime.plan import Kernel
from apollo_tvm.runtime.requirements import Formula
from apollo_tvm.torch_backend.fetches import Fill, InSlot
from apollo_tvm.torch_backend.launches import Result, SlottedLaunch
from apollo_tvm.torch_backend.steps import Step
from apollo_tvm.torch_backend.strides import Order, inverse
from relay_passes.bindings import is_constant
from relay_passes.expr.index import Index, product
from relay_passes.expr.parse import dtype_of, parse_size


def steps_of(
    function: relax.Function,
    inputs: Sequence[int],
    outputs: Sequence[tuple[int, Order]],
    kernels: Iterator[Kernel],
    new_slot: Callable[[Any], int],
    formula: Callable[[Index], Formula],
) -> list[SlottedLaunch | Step]:
    """`kernels` has the plan's next entries. `new_slot` takes what the slot starts with."""
    listed = LaunchList(function)
    slots = dict(zip(function.params[1:], inputs, strict=True))
    returned = dict(zip(listed.results, outputs, strict=True))

    def operand(tensor: relax.Expr) -> int:
        if is_constant(tensor) and tensor not in slots:
            slots[tensor] = new_slot(torch.from_dlpack(tensor.value))
        return slots[tensor]

    def result(tensor: relax.Var) -> Result:
        stored = shape_of(tensor)
        slots[tensor], order = returned.get(tensor) or (new_slot(None), tuple(range(len(stored))))
        return Result(
            slots[tensor],
            getattr(torch, dtype_of(tensor)),
            [formula(stored[at]) for at in inverse(order)],
            order,
        )

    # An update of an empty slice returns its tensor as it came.
    unchanged = {slot: slots[tensor] for tensor, (slot, _) in returned.items() if tensor in slots}
    steps: list[SlottedLaunch | Step] = [
        Step([old], [new], Fill(new, InSlot(old))) for new, old in unchanged.items()
    ]
    for launch, kernel in zip(listed.launches, kernels, strict=False):
        assert kernel.launch is not None and kernel.name == launch.kernel
        operands, results = list(map(operand, launch.reads)), list(map(result, launch.writes))
        pairs = [(operands[read], results[write].slot) for read, write in kernel.launch.may_overwrite]
        numbers = [formula(parse_size(each)) for each in launch.sizes]
        counts = [formula(product(shape_of(listed.home(each)))) for each in launch.reads]
        steps.append(step := SlottedLaunch(kernel, numbers, operands, counts, results, pairs))
        updates = (each for each in launch.writes if each in listed.written_over)
        step.overwrites.update((slots[each], operand(listed.written_over[each])) for each in updates)
    return steps
