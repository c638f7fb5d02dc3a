"""Start TVM's virtual machine, with the functions that its bytecode expects of Python."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.library import first_lines
from apollo_tvm.runtime.native import (
    CPU,
    TVM_VERSION,
    Module,
    Tensor,
    copy_from_numpy,
    copy_to_numpy,
    ffi,
    function,
)
from apollo_tvm.runtime.released import (
    CHECK_BRANCH,
    RUN_OR_CAPTURE,
    allocate_with_room,
    check_branch,
    run_plainly,
)

RELEASE = "apollo_release"  # a function of every model's, which makes the machine drop its last result
Instrument = Callable[..., int]

_POOLED_ALLOCATOR, _ALLOCATE = 2, "vm.builtin.alloc_storage"
_DEBUGGING = (b"relax.run.print", b"relax.run.assert_op", b"vm.builtin.debug_print")
_starting = threading.Lock()


def start(
    bytecode: bytes,
    code: Sequence[Module],
    device: Any,
    instrument: Instrument | None,
    with_room: bool = False,
) -> Module:
    """Start a machine. Each gets an executable of its own, since it writes to it when it starts."""
    if any(name in bytecode for name in _DEBUGGING):
        importlib.import_module("tvm.relax")
    own = _HOST_FUNCTIONS | {"relax.run.shape_to_tensor": partial(_shape_to_tensor, device)}
    if with_room:
        own[_ALLOCATE] = partial(allocate_with_room, function(_ALLOCATE))
    try:
        executable = ffi.get_global_func("ffi.Module.load_from_bytes.relax.VMExecutable")(bytecode)
    except RuntimeError as error:
        raise ModelError(
            f"TVM {TVM_VERSION} cannot read this model's bytecode: {first_lines(error)}"
        ) from error
    for module in code:
        executable.import_module(module)
    machine = executable["vm_load_executable"]()
    places = dict.fromkeys((each.dlpack_device_type(), each.index) for each in (device, CPU))
    # The machine looks its functions up now. TVM's own would answer on the host, whatever the device.
    # Ours do not stay, or `import tvm` would find its names taken.
    with _starting:
        stock = {
            name: ffi.get_global_func(name, allow_missing=True) for name in own if name.encode() in bytecode
        }
        try:
            for name in stock:
                ffi.register_global_func(name, own[name], override=True)
            machine["vm_initialization"](*(n for place in places for n in (*place, _POOLED_ALLOCATOR)))
        finally:
            for name, earlier in stock.items():
                ffi.remove_global_func(name)
                if earlier is not None:
                    ffi.register_global_func(name, earlier)
    if instrument is not None:
        machine["set_instrument"](instrument)
    return machine


def refuse_for_memory(error: RuntimeError) -> None:
    """If that is what a call failed for."""
    if "bad_alloc" in str(error) or "out of memory" in str(error):
        raise MemoryError("there is not enough memory for the model's results at these sizes") from None
    if "Failed to set the allowed dynamic shared memory" in str(
        error
    ):  # in a file that does not say its need
        raise ModelError("this model needs more shared memory than this GPU has; compile it here") from None


def _placed(array: np.ndarray, device: Any) -> Tensor:
    tensor = copy_from_numpy(array)
    return tensor if device == CPU else function("apollo_tvm.move")(tensor, device.index)


def _unique(x: Tensor, ascending: int, index: int, inverse: int, counts: int, axis: int | None = None) -> Any:
    values, first, groups, sizes = np.unique(copy_to_numpy(x), True, True, True, axis)
    order = np.arange(len(first)) if ascending else np.argsort(first)
    extras = [(first[order], index), (np.argsort(order)[groups], inverse), (sizes[order], counts)]
    results = [np.take(values, order, axis), *(array for array, wanted in extras if wanted)]
    tensors = tuple(_placed(each, x.device) for each in results)
    return tensors if tensors[1:] else tensors[0]


def _nonzero(x: Tensor) -> Tensor:
    return _placed(np.stack(np.nonzero(np.atleast_1d(copy_to_numpy(x)))), x.device)


def _shape_to_tensor(device: Any, shape: Sequence[int]) -> Tensor:
    return _placed(np.array(list(shape), np.int64), device)


_HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relax.run.unique": _unique,
    "relax.run.nonzero": _nonzero,
    CHECK_BRANCH: check_branch,
    RUN_OR_CAPTURE: run_plainly,
}
