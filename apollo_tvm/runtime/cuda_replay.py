"""Record launches as CUDA graphs, and replay them.

TVM's own capture is global, on a blocking stream: while it lasts, other threads cannot use CUDA.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

from apollo_tvm.runtime import cuda_driver as driver
from apollo_tvm.runtime import native
from apollo_tvm.runtime.native import ffi

# They have one length, so that the bytecode can be edited in place.
STOCK_NAME, OUR_NAME = "vm.builtin.cuda_graph.run_or_capture", "apollo_tvm.cuda_graph.run_or_capture"
_NON_BLOCKING, _RELAXED = 1, 2


class Replay:
    """Of one virtual machine."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._graphs: dict[int, tuple[ctypes.c_void_p, Any]] = {}

    def __call__(self, machine: Any, launches: Any, arguments: Sequence[Any], number: int, *_: Any) -> Any:
        if number in self._graphs:
            graph, results = self._graphs[number]
            driver.call("cuGraphLaunch", graph, ctypes.c_void_p(ffi.get_raw_stream(self._device)))
            return results
        invoke = native.function("vm.builtin.invoke_closure")
        invoke(machine, launches, *arguments)  # it gives this call's results, and loads the kernels
        stream, recorded, graph = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        driver.call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        try:
            driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                with ffi.use_raw_stream(self._device, stream.value):
                    results = invoke(machine, launches, *arguments)
            finally:
                driver.call("cuStreamEndCapture", stream, ctypes.byref(recorded))
            driver.call("cuGraphInstantiateWithFlags", ctypes.byref(graph), recorded, ctypes.c_uint64(0))
        finally:
            driver.library().cuGraphDestroy(recorded)
            driver.library().cuStreamDestroy_v2(stream)
        weakref.finalize(self, driver.library().cuGraphExecDestroy, graph)
        self._graphs[number] = graph, results
        return results
