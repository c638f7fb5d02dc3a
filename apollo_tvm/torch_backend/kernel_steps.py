"""Read the launches from the calls of a fused Relax function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tvm import relax

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.sizes.lengths import shape_of
from apollo_tvm.runtime.plan import Kernel
from apollo_tvm.runtime.requirements import Formula
from apollo_tvm.torch_backend.fetches import Fill, InSlot
from apollo_tvm.torch_backend.launches import Result, SlottedLaunch
from apollo_tvm.torch_backend.steps import Step
from apollo_tvm.torch_backend.strides import Order, inverse
from relay_passes.bindings import is_constant, packed_name
from relay_passes.effects import AFTER, UPDATED
from relay_passes.expr.index import Index, product
from relay_passes.expr.parse import parse_shape, parse_size


def read_launches(
    function: relax.Function,
    inputs: Sequence[int],
    outputs: Sequence[tuple[int, Order]],
    kernels: Iterator[Kernel],
    new_slot: Callable[[Any], int],
    formula: Callable[[Index], Formula],
) -> list[SlottedLaunch | Step]:
    """`kernels` has the plan's next entries. `new_slot` takes what the slot starts with."""
    values = relax.analysis.get_var2val(function)

    def origin(expr: relax.Expr) -> Any:
        """A tuple, a parameter, or a call's variable with the number of the result."""
        while isinstance(values.get(expr), relax.Var):
            expr = values[expr]
        value = values.get(expr, expr)
        if packed_name(value) in (AFTER, UPDATED):
            return origin(value.args[1 if packed_name(value) == AFTER else 2])
        if not isinstance(value, relax.TupleGetItem):
            return value if isinstance(value, relax.Tuple) else (expr, 0)
        whole = origin(value.tuple_value)
        return (
            origin(whole.fields[value.index]) if isinstance(whole, relax.Tuple) else (whole[0], value.index)
        )

    slots = dict(zip(map(origin, function.params[1:]), inputs, strict=True))
    returned = dict(zip(map(origin, origin(function.body.body).fields), outputs, strict=True))

    def operand(expr: relax.Expr) -> int:
        if is_constant(expr) and origin(expr) not in slots:
            slots[origin(expr)] = new_slot(torch.from_dlpack(expr.value))
        return slots[origin(expr)]

    def result(key: Any, ty: Any, dtype: str) -> Result:
        stored = parse_shape(ty.shape.values)
        slots[key], order = returned.get(key) or (new_slot(None), tuple(range(len(stored))))
        return Result(
            slots[key], getattr(torch, dtype), [formula(stored[at]) for at in inverse(order)], order
        )

    # An update of an empty slice returns its tensor as it came.
    unchanged = {slot: slots[key] for key, (slot, _) in returned.items() if key in slots}
    launches = []
    writers: dict[int, SlottedLaunch] = {}
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        if packed_name(call := binding.value) == UPDATED:
            base, part = map(operand, call.args[1:])
            writers[part].overwrites[part] = base
        elif isinstance(call, relax.Call) and packed_name(call) != AFTER:
            kernel = next(kernels)
            if (launch := kernel.launch) is None:
                raise ModelError(f"cannot make a kernel of {kernel.operators[0].name}: {kernel.fallback}")
            arguments = list(call.args[1].fields)
            sizes, tensors = list(map(parse_size, arguments[: launch.sizes])), arguments[launch.sizes :]
            operands, elements = list(map(operand, tensors)), [product(shape_of(each)) for each in tensors]
            types = call.ty.fields if len(launch.writes) > 1 else [call.ty]
            results = [result((binding.var, n), types[n], dtype) for n, dtype in enumerate(launch.writes)]
            pairs = [(operands[read], results[write].slot) for read, write in launch.may_overwrite]
            numbers, counts = (list(map(formula, each)) for each in (sizes, elements))
            launches.append(SlottedLaunch(kernel, numbers, operands, counts, results, pairs))
            writers |= dict.fromkeys((each.slot for each in results), launches[-1])
    return [*(Step([old], [new], Fill(new, InSlot(old))) for new, old in unchanged.items()), *launches]
