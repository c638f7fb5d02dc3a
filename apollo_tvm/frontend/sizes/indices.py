"""Find the inputs whose every element indexes a table, such as token ids, so that the host can check them.

A CUDA kernel that meets a bad index can only trap, which ends the process's CUDA context.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import tvm
from tvm import relax

from relay_passes.bindings import op_name
from relay_passes.expr import scalar
from relay_passes.expr.axes import digits, split_axes
from relay_passes.expr.index import ZERO, Axis, Index, product
from relay_passes.expr.parse import Unreadable, dtype_of
from relay_passes.expr.scalar import TRUE, Load, Lookup
from relay_passes.expr.term import find
from relay_passes.operations import Operation, Tensors, read_operation

_KEEP_EVERY_ELEMENT = ("reshape", "flatten", "squeeze", "expand_dims", "permute_dims", "broadcast_to")
_Inputs = Mapping[relax.Expr, int]
"""For each tensor that holds just the values of an input, that input's number."""


@dataclass(frozen=True)
class IndexRange:
    """The elements of input `number` lie in `[low, high)`, unless no element is `gathered`."""

    number: int
    low: Index
    high: Index
    gathered: Index


def index_ranges(module: tvm.IRModule) -> Iterator[IndexRange]:
    main = module["main"]
    inputs = {each: number for number, each in enumerate(main.params) if "int" in dtype_of(each)}
    for binding in (binding for block in main.body.blocks for binding in block.bindings) if inputs else ():
        value, name = binding.value, op_name(binding.value)
        if name in _KEEP_EVERY_ELEMENT or (name == "astype" and dtype_of(binding.var) == "int64"):
            value = value.args[0]
        if value in inputs:
            inputs[binding.var] = inputs[value]
        elif name == "take" and value.args[1] in inputs and value.attrs.mode == "fast":
            yield from _of_take(binding, inputs)
        elif name == "call_tir" and any(operand in inputs for operand in value.args[1].fields):
            yield from _of_function(module, binding, inputs)


def _of_take(binding: relax.VarBinding, inputs: _Inputs) -> Iterator[IndexRange]:
    (table, indices), axis = binding.value.args, int(binding.value.attrs.axis or 0)
    try:
        lengths, result = map(Tensors().shape, (table, binding.var))
    except Unreadable:
        return
    yield IndexRange(inputs[indices], ZERO, lengths[axis], product(result))


def _of_function(module: tvm.IRModule, binding: relax.VarBinding, inputs: _Inputs) -> Iterator[IndexRange]:
    tensors = Tensors()
    operation = read_operation(module, binding, tensors)
    if not isinstance(operation, Operation) or operation.primitive.reduced:
        return
    for lookup in find([operation.primitive.value], Lookup):
        for load in find([lookup.value], Load) if lookup.guard is TRUE else ():
            source, low = tensors.tensor(load.buffer), _lowest(lookup, load)
            if source in inputs and low is not None and _reads_all(load, operation.primitive.position):
                yield IndexRange(inputs[source], low, lookup.limit, operation.result.size)


def _lowest(lookup: Lookup, load: Load) -> Index | None:
    """Of the values that `load` may have, if it is used as it is or counted from the end."""
    index = scalar.cast(load, "int64")
    if lookup.value is index:
        return ZERO
    from_the_end = scalar.select(index < 0, index + scalar.index_value(lookup.limit, "int64"), index)
    return -lookup.limit if lookup.value is from_the_end else None


def _reads_all(load: Load, position: Axis) -> bool:
    parts, (offset,) = split_axes([position], [load.offset])
    return load.guard is TRUE and digits(offset, parts[position], load.buffer.size) is not None
