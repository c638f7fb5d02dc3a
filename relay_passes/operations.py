"""Read `call_tir` bindings as primitives over named buffers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import tvm
from tvm import relax, tirx

from relay_passes.bindings import called_function, is_constant, is_known, known_shape, op_name
from relay_passes.expr.index import Index, product
from relay_passes.expr.parse import VALUE_TYPES, Parser, Unreadable, dtype_of
from relay_passes.expr.scalar import Buffer, Load, Parameter, Weight, constant
from relay_passes.expr.term import substitute
from relay_passes.primitive import Primitive, loop_nests, read_nest
from relay_passes.refusal import Refusal

OPERATOR = "apollo.operator"  # on a PrimFunc: the operator that it was legalized from


class Tensors:
    """Gives each Relax tensor a buffer, and finds the tensor again."""

    def __init__(self) -> None:
        self.sizes: dict[Any, Index] = {}
        self.names: dict[relax.Expr, str] = {}
        self._shapes: dict[Buffer, tuple[Index, ...]] = {}
        self._uses: Counter[str] = Counter()
        self._buffers: dict[relax.Expr, Buffer] = {}
        self._tensors: dict[Buffer, relax.Expr] = {}

    def shape(self, tensor: relax.Expr) -> tuple[Index, ...]:
        shape = known_shape(tensor)
        if shape is None:
            raise Unreadable("a shape is known only at run time")
        return tuple(map(Parser(self.sizes, {}).index, shape))

    def buffer(self, tensor: relax.Expr) -> Buffer:
        if tensor not in self._buffers:
            kind = Weight if is_known(tensor) else Parameter if is_constant(tensor) else Buffer
            buffer = kind(f"t{len(self._tensors)}", dtype_of(tensor), product(self.shape(tensor)))
            self._buffers[tensor], self._tensors[buffer] = buffer, tensor
        return self._buffers[tensor]

    def alias(self, inner: relax.Var, outer: relax.Expr) -> None:
        """Let a callee's variable share the buffer of the caller's tensor."""
        self._buffers[inner] = self.buffer(outer)

    def part_of(self, tensor: relax.Expr, shape: Sequence[Index]) -> Buffer:
        """A buffer of its own shape in a tensor's memory, such as the rows that are no padding."""
        buffer = Buffer(f"t{len(self._tensors)}", dtype_of(tensor), product(shape))
        self._tensors[buffer], self._shapes[buffer] = tensor, tuple(shape)
        return buffer

    def shape_of(self, buffer: Buffer) -> tuple[Index, ...]:
        if buffer not in self._shapes:
            self._shapes[buffer] = self.shape(self._tensors[buffer])
        return self._shapes[buffer]

    def name(self, buffer: Buffer) -> str:
        """The tensor's name, made unique: Relax lets variables share one."""
        if (tensor := self._tensors[buffer]) not in self.names:
            name = str(getattr(tensor, "name", "constant"))
            self._uses[name] += 1
            self.names[tensor] = name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"
        return self.names[tensor]

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._tensors

    def tensor(self, buffer: Buffer) -> relax.Expr:
        return self._tensors[buffer]


@dataclass(frozen=True, eq=False)
class Operation:
    """One binding that is a primitive."""

    binding: relax.VarBinding
    operator: str
    result: Buffer
    primitive: Primitive
    inputs: tuple[Buffer, ...]
    """Its tensor arguments, read or not. Constants of one element are part of the primitive."""

    @property
    def name(self) -> str:
        return str(self.binding.var.name)


def operator_of(module: tvm.IRModule, value: relax.Expr) -> str:
    function = called_function(module, value)
    if function is not None:
        return str(function.attrs.get(OPERATOR, value.args[0].name_hint))
    if isinstance(value, relax.Call) and value.args and isinstance(value.args[0], relax.ExternFunc):
        return str(value.args[0].global_symbol)
    return op_name(value) or type(value).__name__


def plain_name(operator: str) -> str:
    """`tir_exp1`, TVM's name for the second function that it made from `exp`, is `exp`."""
    return re.sub(r"^tir_|\d+$", "", operator)


def read_operation(module: tvm.IRModule, binding: relax.Binding, tensors: Tensors) -> Operation | Refusal:
    function = called_function(module, binding.value)
    if function is None or not isinstance(binding, relax.VarBinding):
        return Refusal("opaque", "it is not a tensor computation in TIR")
    if not isinstance(binding.var.ty, relax.TensorType):
        return Refusal("opaque", "it computes several results at once")
    arguments = [*binding.value.args[1].fields, binding.var]
    signature = read_signature(arguments, tensors)
    primitive = signature if isinstance(signature, Refusal) else _only_stage(function, signature)
    if isinstance(primitive, Refusal):
        return primitive
    replacements: dict[Any, Any] = {b: tensors.buffer(arguments[int(b.name)]) for b in primitive.consulted}
    for load in primitive.loads:
        argument = arguments[int(load.buffer.name)]
        replacements[load.buffer] = tensors.buffer(argument)
        if is_inline(argument):
            replacements[load] = constant(argument.value.numpy().item(), load.dtype)
    (value,) = substitute([primitive.value], replacements)
    primitive = Primitive(primitive.position, primitive.reduced, value)
    inputs = dict.fromkeys(tensors.buffer(a) for a in arguments[:-1] if not is_inline(a))
    operator = operator_of(module, binding.value)
    return Operation(binding, operator, tensors.buffer(binding.var), primitive, tuple(inputs))


def is_inline(argument: relax.Expr) -> bool:
    """Whether an argument is a size or a single number, which needs no buffer."""
    return tvm.ir.is_prim_expr(argument) or (is_known(argument) and set(argument.value.shape) <= {1})


Signature = tuple[tuple[Index, ...] | Index, ...]
"""For each argument of a call, a tensor's shape or an integer's value."""


def read_signature(arguments: Sequence[Any], tensors: Tensors) -> Signature | Refusal:
    if any(isinstance(a.ty, relax.TensorType) and dtype_of(a) not in VALUE_TYPES for a in arguments):
        return Refusal("opaque", "it works on an element type that only TVM handles")
    try:
        integer = Parser(tensors.sizes, {}).index
        return tuple(integer(a) if tvm.ir.is_prim_expr(a) else tensors.shape(a) for a in arguments)
    except Unreadable as reason:
        return Refusal("opaque", str(reason))


@lru_cache(maxsize=1024)
def read_stages(function: tirx.PrimFunc, signature: Signature) -> list[tuple[Any, Primitive]] | Refusal:
    """Each loop nest's TIR buffer and primitive. Buffer `i` of `all_buffers` is named `str(i)`."""
    nests = loop_nests(function)
    if nests is None or len(signature) != len(function.params):
        return Refusal("opaque", "it is not written as blocks")
    sizes: dict[Any, Index] = {}
    for parameter, argument in zip(function.params, signature, strict=True):
        if isinstance(argument, Index):
            sizes[parameter] = argument
        elif (
            tirx.is_buffer_var(parameter) and not parameter.strides and len(parameter.shape) == len(argument)
        ):
            sizes |= {n: a for n, a in zip(parameter.shape, argument, strict=True) if isinstance(n, tirx.Var)}
        else:
            return Refusal("opaque", "a parameter is not a dense buffer")
    size = Parser(sizes, {}).index
    try:
        buffers = {
            tir: Buffer(str(number), dtype_of(tir), product(map(size, tir.shape)))
            for number, tir in enumerate(all_buffers(function))
            if tirx.is_buffer_var(tir)
        }
    except Unreadable as reason:
        return Refusal("opaque", str(reason))
    for parameter, argument in zip(function.params, signature, strict=True):
        if not isinstance(argument, Index) and buffers[parameter].size is not product(argument):
            return Refusal("opaque", "its shapes can be checked only at run time")
    readable = {buffers.get(parameter) for parameter in function.params}
    stages = []
    for nest in nests:
        stage = read_nest(nest, buffers, sizes)
        if isinstance(stage, Refusal):
            return stage
        if not _reads_only(stage[1].loads, readable):
            return Refusal("opaque", "it reads a buffer before filling it")
        readable.add(buffers[stage[0]])
        stages.append(stage)
    if len({target for target, _ in stages}) < len(stages):
        return Refusal("opaque", "it fills one buffer in several steps")
    return stages


def all_buffers(function: tirx.PrimFunc) -> list[Any]:
    return [*function.params, *function.body.block.alloc_buffers]


def _reads_only(loads: Sequence[Load], allowed: set[Any]) -> bool:
    return all(load.buffer in allowed for load in loads)


def _only_stage(function: tirx.PrimFunc, signature: Signature) -> Primitive | Refusal:
    stages = read_stages(function, signature)
    if isinstance(stages, Refusal):
        return stages
    if len(stages) != 1 or not stages[0][0].same_as(function.params[-1]):
        return Refusal("opaque", "it has several loop nests; Legalize opens those")
    return stages[0][1]
