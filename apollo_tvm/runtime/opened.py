"""A program that the runtime in `c/` has opened, on the CPU or on one GPU."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from functools import partial

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.description import description_of
from apollo_tvm.runtime.host import Refused, array_call, runtime
from apollo_tvm.runtime.native import Module, Tensor, ffi, function
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.toolchain import in_memory


class Opened:
    """An `apollo_model`, which is closed when the last model or state that uses it is dropped."""

    def __init__(
        self, program: Program, threads: int, start: Callable[[Program], Module], gpu: int = -1
    ) -> None:
        if not program.machine.is_this_system:
            program.machine.require_host()
        close, variants, placed = runtime().apollo_close, (*program.variants, program), dict[Tensor, Tensor]()
        for weight in dict.fromkeys(weight for each in variants for weight in each.weights):
            placed[weight] = weight if gpu < 0 else function("apollo_tvm.move")(weight, gpu)
        parts = (
            x
            for each in variants
            for x in (partial(start, each), ffi.Array(list(map(placed.get, each.weights))))
        )
        with in_memory(description_of(program)) as path:
            try:
                self.address = function("apollo_tvm.open")(
                    path, 1 if program.stores_past_rows else threads, gpu, *parts
                )
            except Refused as error:
                raise ModelError(f"cannot load the model's machine code: {error}") from error
        self.gpu, self.call, self.call_with_arrays = gpu, function("apollo_tvm.call"), array_call()
        self.takes_arrays = not any(each.bytecode for each in variants)
        """The virtual machine needs tensors that own their memory, since a result may be a view of one."""
        weakref.finalize(self, close, ctypes.c_void_p(self.address)).atexit = False
