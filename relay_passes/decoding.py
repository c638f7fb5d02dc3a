"""What counts as *decoding*: the few cheap steps that widen, centre and scale a narrow tensor.

They are never folded or stored. Each reader repeats them, so that it reads the narrow elements.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import tvm
from tvm import relax

from relay_passes.bindings import is_constant, module_bindings, op_name, operands_of
from relay_passes.classify import factors
from relay_passes.expr.parse import VALUE_TYPES, dtype_of
from relay_passes.expr.scalar import Apply, Buffer, Weight, bytes_of, is_float
from relay_passes.operations import Operation, Tensors, read_operation

BYTES = ("int8", "uint8")
NARROW = (*BYTES, "float16", "bfloat16")
ARITHMETIC = ("astype", "add", "subtract", "multiply")
VIEWS = ("reshape", "flatten", "squeeze", "expand_dims", "permute_dims")
WORTH_KEEPING_HALF = 1 << 14  # elements
_MOST_WORK = 5  # instructions in one step


def widens_a_weight(variable: relax.Var, call: relax.Call) -> bool:
    """Whether a call on constants starts a decoding. The weight then stays as narrow as the file has it."""
    constants = filter(is_constant, operands_of(call))
    weights = [each for each in constants if sum(n > 1 for n in each.value.shape) > 1]
    if not weights or not {dtype_of(variable), *map(dtype_of, weights)} <= VALUE_TYPES - {"bool"}:
        return False
    largest = max(weights, key=lambda each: math.prod(each.value.shape))
    count, size = math.prod(largest.value.shape), bytes_of(dtype_of(largest))
    grows = math.prod(map(int, variable.ty.shape.values)) >= count and bytes_of(dtype_of(variable)) > size
    return grows and (size == 1 or (size == 2 and count >= WORTH_KEEPING_HALF))


class Decodings:
    """The decoded weights of a module, before or after it is legalized."""

    def __init__(self, module: tvm.IRModule) -> None:
        self._fixed: set[relax.Var] = set()
        self.steps: dict[relax.Var, dict[relax.Var, relax.Call]] = {}
        """For each step, itself and those before it."""
        for binding in module_bindings(module):
            operands = operands_of(call) if op_name(call := binding.value) else []
            tensors = [each for each in operands if isinstance(each.ty, relax.TensorType)]
            if not tensors or not all(map(self.is_fixed, tensors)):
                continue
            self._fixed.add(binding.var)
            earlier = {step: made for each in tensors for step, made in self.steps.get(each, {}).items()}
            starts = any(is_constant(each) and dtype_of(each) in NARROW for each in tensors)
            if not (starts or earlier) or not all(
                is_constant(each) or each in self.steps for each in tensors
            ):
                continue
            if op_name(call) in ARITHMETIC + VIEWS or _is_cheap(read_operation(module, binding, Tensors())):
                self.steps[binding.var] = earlier | {binding.var: call}

    def is_fixed(self, tensor: relax.Expr) -> bool:
        """Whether it is computed from constants alone."""
        return is_constant(tensor) or tensor in self._fixed


def decoded_weights(operations: Iterable[Operation]) -> set[Buffer]:
    """The same steps in the graph of primitives."""
    decoded: set[Buffer] = set()
    for each in operations:
        if (
            each.inputs
            and all(isinstance(b, Weight) or b in decoded for b in each.inputs)
            and _is_cheap(each)
        ):
            decoded.add(each.result)
    return decoded


def decoded_activations(operations: Iterable[Operation]) -> set[Buffer]:
    """The floats that one instruction makes of bytes, or that one scale makes of such."""
    decoded: set[Buffer] = set()
    for each in operations:
        large = [buffer for buffer in each.inputs if buffer.size is each.result.size]
        if len(large) == each.primitive.work == 1 and is_float(each.result.dtype) and _is_cheap(each):
            scales = large[0] in decoded and len(each.inputs) == 2 and factors(each.primitive.value)
            if large[0].dtype in BYTES or scales:
                decoded.add(each.result)
    return decoded


def widenings_of_stored_bytes(operations: Sequence[Operation]) -> set[Buffer]:
    """The first steps of decoding bytes that something else reads as they are, as an integer product does."""
    casts = [
        each
        for each in operations
        if isinstance(value := each.primitive.value, Apply)
        and value.op == "cast"
        and each.primitive.work == 1
        if [buffer.dtype in BYTES for buffer in each.inputs] == [True] and each.result.dtype not in BYTES
    ]
    stored = {buffer for each in set(operations).difference(casts) for buffer in each.inputs}
    return {each.result for each in casts if each.inputs[0] in stored}


def _is_cheap(operation: object) -> bool:
    primitive = operation.primitive if isinstance(operation, Operation) else None
    return primitive is not None and primitive.work <= _MOST_WORK and not primitive.folds
