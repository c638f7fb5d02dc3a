"""Read the fields of a DLPack tensor in TIR."""

from __future__ import annotations

import enum
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx


class Field(enum.IntEnum):
    """TVM's numbers for them."""

    DATA, SHAPE, STRIDES, BYTE_OFFSET, WORD = 1, 2, 3, 8, 17


def field_of(tensor: Any, field: Field) -> Any:
    return tirx.tvm_struct_get(tensor, 0, int(field), "uint64" if field is Field.BYTE_OFFSET else "handle")


def word_of(address: Any, number: int) -> Any:
    """An element of the array of int64 at `address`."""
    return tirx.tvm_struct_get(address, number, int(Field.WORD), "int64")


def _first_element(tensor: Any) -> Any:
    return tirx.handle_add_byte_offset(field_of(tensor, Field.DATA), field_of(tensor, Field.BYTE_OFFSET))


def AddByteOffsets() -> tvm.transform.Pass:
    """Start each buffer at its tensor's `byte_offset`. `MakePackedAPI` only asserts that this is 0."""

    def with_offset(call: tvm.ir.Call, mutator: Any) -> Any:
        is_data = getattr(call.op, "name", "") == "tirx.tvm_struct_get" and call.args[2].value == Field.DATA
        return _first_element(call.args[0]) if is_data else mutator.default_mutate(call)

    def add(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        skip_loop = tirx.For, lambda loop, _: loop  # the arguments are unpacked before the first
        return function.with_body(
            tvm_ffi.structural_mutate(function.body, [(tvm.ir.Call, with_offset), skip_loop])
        )

    return tirx.transform.prim_func_pass(add, opt_level=0, name="AddByteOffsets")
