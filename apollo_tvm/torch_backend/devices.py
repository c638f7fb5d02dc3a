"""What differs between CPU and CUDA tensors: the target, loading kernels, alignment and streams."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import backends
from torch._C._dynamo.guards import _empty_strided_cpu
from torch.utils._pytree import tree_leaves

from apollo_tvm.build.cache import Cache
from apollo_tvm.options import Options
from apollo_tvm.runtime.cuda import KERNEL_ALIGNMENT
from apollo_tvm.runtime.native import ffi

if TYPE_CHECKING:  # a process whose graphs are all in the cache never imports the compiler
    import tvm

    from apollo_tvm.targets.target import Target

_PRECISIONS = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
HUGE_PAGE = 2 << 20
CALL_SECONDS = 4e-6  # of a step in Python, with its allocations
Kernels = Mapping[str, Callable[..., Any]]


class Device:
    """The CPU."""

    alignment = 1

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def target(self, options: Options) -> Target:
        from apollo_tvm.targets import target_of

        return target_of("cpu", replace(options, threads=torch.get_num_threads())).with_call_seconds(
            CALL_SECONDS
        )

    def load(self, fused: tvm.IRModule, target: Target, cache: Cache | None) -> Kernels:
        from apollo_tvm.torch_backend.loading import load_kernels

        return load_kernels(fused, target, cache)

    def allocator(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> Callable[[], Any]:
        empty = partial(_empty_strided_cpu, tuple(shape), tuple(strides), dtype)  # it skips the dispatcher
        size = math.prod(shape) * dtype.itemsize
        if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            return empty
        advise = ctypes.CDLL(None).madvise
        advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

        def on_huge_pages() -> Any:
            """Touching new memory a small page at a time takes longer than most kernels that fill it."""
            tensor = empty()
            into_page = tensor.data_ptr() % mmap.PAGESIZE
            advise(tensor.data_ptr() - into_page, size + into_page, mmap.MADV_HUGEPAGE)
            return tensor

        return on_huge_pages

    def entered(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self) -> None:
        pass


class CudaDevice(Device):
    alignment = KERNEL_ALIGNMENT

    def target(self, options: Options) -> Target:
        from apollo_tvm.targets import target_of

        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        with torch.cuda.device(self.place):
            return target_of("cuda", replace(options, tf32=tf32))

    def allocator(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> Callable[[], Any]:
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=self.place)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with torch.cuda.device(self.place):
            stream = torch.cuda.current_stream().cuda_stream
            with ffi.use_raw_stream(ffi.device("cuda", self.place.index), stream):
                yield

    def wait(self) -> None:
        torch.cuda.synchronize(self.place)


def device_of(nodes: Sequence[Any]) -> Device:
    """A graph's first GPU, if it uses one."""
    values = tree_leaves([node.meta.get("val") for node in nodes])
    gpu = next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), None)
    return CudaDevice(gpu) if gpu and torch.version.cuda else Device(torch.device("cpu"))


def precisions() -> list[str]:
    return [each.fp32_precision for each in _PRECISIONS]
