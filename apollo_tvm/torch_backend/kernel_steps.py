"""Steps that launch kernels, read from the calls of a fused Relax function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tvm import relax

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.sizes.lengths import shape_of
from apollo_tvm.runtime.plan import Kernel
from apollo_tvm.torch_backend.devices import Device
from apollo_tvm.torch_backend.layouts import Order, dense_strides, inverse
from apollo_tvm.torch_backend.sizes import GraphSizes, Values, example
from apollo_tvm.torch_backend.steps import Action, Step
from relay_passes.bindings import is_constant
from relay_passes.expr.index import Index, product
from relay_passes.expr.parse import parse_shape, parse_size


@dataclass(frozen=True)
class Result:
    slot: int
    dtype: torch.dtype
    shape: Sequence[Index]
    order: Order


@dataclass(frozen=True)
class SlottedLaunch:
    """A launch of the plan, with the slots of its tensors."""

    kernel: Kernel
    sizes: Sequence[Index]
    inputs: Sequence[int]
    elements: Sequence[Index]
    """Of each input."""
    results: Sequence[Result]
    may_overwrite: Sequence[tuple[int, int]]
    """The slots of an input, and of a result that may take its memory."""
    overwrites: dict[int, int] = field(default_factory=dict)
    """For a result, the input whose memory it takes."""


def read_launches(
    function: relax.Function,
    inputs: Sequence[int],
    outputs: Sequence[tuple[int, Order]],
    kernels: Iterator[Kernel],
    new_slot: Callable[[Any], int],
) -> list[SlottedLaunch]:
    """`kernels` has the plan's next entries. `new_slot` takes what the slot starts with."""
    values = relax.analysis.get_var2val(function)

    def origin(expr: relax.Expr) -> Any:
        """A tuple, a parameter, or a call's variable with the number of the result."""
        while isinstance(values.get(expr), relax.Var):
            expr = values[expr]
        value = values.get(expr, expr)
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
        return Result(slots[key], getattr(torch, dtype), [stored[at] for at in inverse(order)], order)

    launches = []
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        if isinstance(call := binding.value, relax.Call):
            kernel = next(kernels)
            if (launch := kernel.launch) is None:
                raise ModelError(f"cannot make a kernel of {kernel.operators[0].name}: {kernel.fallback}")
            arguments = list(call.args[1].fields)
            sizes, tensors = list(map(parse_size, arguments[: launch.sizes])), arguments[launch.sizes :]
            operands, elements = list(map(operand, tensors)), [product(shape_of(each)) for each in tensors]
            types = call.ty.fields if len(launch.writes) > 1 else [call.ty]
            results = [result((binding.var, n), types[n], dtype) for n, dtype in enumerate(launch.writes)]
            pairs = [(operands[read], results[write].slot) for read, write in launch.may_overwrite]
            launches.append(SlottedLaunch(kernel, sizes, operands, elements, results, pairs))
    return launches


def launch_step(launch: SlottedLaunch, kernels: Mapping[str, Any], sizes: GraphSizes, device: Device) -> Step:
    function = kernels[launch.kernel.name]
    inputs, results = launch.inputs, [each.slot for each in launch.results]
    tensors, overwrites = [*inputs, *results], list(launch.overwrites.items())

    def at_sizes(values: Values) -> Action:
        numbers = [sizes.length(size, values) for size in launch.sizes]
        empty = [at for at, count in enumerate(launch.elements) if not sizes.length(count, values)]
        fresh = []
        for each in launch.results:
            shape = [sizes.length(length, values) for length in each.shape]
            if each.slot not in launch.overwrites:
                fresh.append(
                    (each.slot, device.allocator(shape, dense_strides(shape, each.order), each.dtype))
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

    return Step(inputs, results, at_sizes, launch.kernel)


@dataclass(frozen=True)
class Given:
    """A tensor from PyTorch: where it is, and where and how kernels read it."""

    node: Any
    source: int
    slot: int
    order: Order


def dense_step(given: Sequence[Given], sizes: GraphSizes, device: Device) -> Step:
    """A kernel sees only an address, so a tensor from PyTorch is copied unless it is just as was planned."""
    sources, targets = [each.source for each in given], [each.slot for each in given]
    dtypes, alignment = [example(each.node).dtype for each in given], device.alignment

    def at_sizes(values: Values) -> Action:
        shapes = [tuple(sizes.number(n, values) for n in example(each.node).shape) for each in given]
        strides = [tuple(dense_strides(shape, each.order)) for shape, each in zip(shapes, given, strict=True)]
        plans = list(zip(given, shapes, strides, dtypes, strict=True))

        def action(slots: list[Any]) -> None:
            for each, shape, planned, dtype in plans:
                x = slots[each.source]
                if x.shape != shape:
                    raise RuntimeError(
                        f"{each.node.name} has the shape {tuple(x.shape)}, but was traced with {shape}"
                    )
                dense = x.stride() == planned or x.permute(each.order).is_contiguous()
                address = x.data_ptr()  # null for autograd's zeros, which have no memory
                if not (dense and address and address % alignment == 0 and x.dtype is dtype) or x.is_neg():
                    x = torch.empty_strided(shape, planned, dtype=dtype, device=device.place).copy_(x)
                slots[each.slot] = x

        return action

    return Step(sources, targets, at_sizes)
