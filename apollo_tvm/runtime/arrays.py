"""Hand NumPy arrays and torch tensors to TVM and back, without copying."""

from __future__ import annotations

import itertools
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from apollo_tvm.errors import InputError
from apollo_tvm.runtime import native
from apollo_tvm.runtime.native import ffi
from apollo_tvm.runtime.signature import Input, refuse_mappings

_ITEM = native.function("ffi.ArrayGetItem")


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))  # it may be half imported


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def as_array(value: Any, expected: Input) -> Any:
    """Python's numbers and lists have no element type, so they take the input's."""
    if is_torch(value):
        return value
    refuse_mappings([value])
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"input {expected.name!r}: its rows differ in length") from error
    if type(value) in (list, tuple, bool, int, float) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(expected.dtype)
        if "float" not in expected.dtype and not np.array_equal(converted, array):
            raise InputError(f"input {expected.name!r}: {expected.dtype} cannot hold these values")
        return converted
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def value_range(array: Any) -> tuple[int, int]:
    """Of integers. For a CUDA tensor it waits for the stream, once."""
    if is_torch(array) and not array.is_cpu:
        least, greatest = sys.modules["torch"].stack(array.long().aminmax()).tolist()
        return least, greatest
    array = np.asarray(array)
    return int(array.min()), int(array.max())


class _Writable:
    """TVM refuses a read-only array even as an input that nothing writes, so hide the flag."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def to_tvm(array: Any, may_be_updated: bool = False) -> Any:
    """The same memory as a TVM tensor, or else a dense copy."""
    if 0 in array.shape:  # TVM would object to its strides
        return native.empty(tuple(array.shape), dtype_name(array))
    if is_torch(array):
        return ffi.from_dlpack(array.detach().resolve_neg().contiguous())
    if array.dtype.kind not in "biuf" or array.dtype.isbuiltin == 2:  # DLPack lacks ml_dtypes
        return native.copy_from_numpy(array)
    if not array.flags.c_contiguous or (may_be_updated and not array.flags.writeable):
        array = np.array(array, order="C")
    return ffi.from_dlpack(array if array.flags.writeable else np.asarray(_Writable(array)))


def write_back(tensor: Any, array: Any, name: str) -> None:
    """If `to_tvm` made a copy and the model has updated that, update the array too."""
    if 0 in array.shape or tensor.data_ptr() == (array.data_ptr() if is_torch(array) else array.ctypes.data):
        return
    before = to_tvm(array)
    if bytes(native.memory_of(tensor)) == bytes(native.memory_of(before)):
        return
    if is_torch(array):
        array.detach().copy_(from_tvm(tensor, True))
    elif array.flags.writeable:
        array[...] = from_tvm(tensor, False)
    else:
        raise InputError(f"input {name!r} is read-only, but the model updates it")


def items_of(array: Any) -> list[Any]:
    return list(map(_ITEM, itertools.repeat(array), range(len(array))))  # twice as fast as iterating


def from_tvm(value: Any, as_torch: bool) -> Any:
    """The result keeps TVM's memory alive, and returns it to TVM's pool when it is dropped."""
    if not as_torch and isinstance(value, ffi.Tensor):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError):  # on a GPU, or of a type that only ml_dtypes has
            return native.copy_to_numpy(value)
    if isinstance(value, ffi.Array):
        items = items_of(value)
        if not as_torch:
            with suppress(AttributeError, BufferError, RuntimeError):  # one of them needs more care
                return tuple(map(np.from_dlpack, items))
        return tuple([from_tvm(item, as_torch) for item in items])
    if isinstance(value, ffi.Tensor):
        return sys.modules["torch"].from_dlpack(value)
    array = np.array(value, np.int64)  # a shape, or one of its dimensions
    return sys.modules["torch"].from_numpy(array) if as_torch else array
