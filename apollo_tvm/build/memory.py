"""Keep a model's memory bounded."""

from __future__ import annotations

import ctypes
import functools
import gc
import platform
import sys

import psutil
import tvm
from tvm import relax, tirx

from relay_passes.bindings import op_name, rewrite_blocks

_WORTH_A_COLLECTION = 32 << 20  # bytes; a full collection takes longer than a small compile


def RoundUpAllocations() -> tvm.transform.Pass:
    """Before: `alloc_storage(256 * n)`. After: `alloc_storage(the next power of two)`.

    TVM's pool reuses a buffer only for exactly the same size, and frees none. So it would grow with
    every new input length.
    """

    def rounded(binding: relax.Binding) -> relax.Binding:
        call = binding.value
        if op_name(call) != "memory.alloc_storage" or not isinstance(call.args[0], relax.ShapeExpr):
            return binding
        shape = relax.ShapeExpr([_power_of_two(size) for size in call.args[0].values])
        return relax.VarBinding(binding.var, relax.Call(call.op, [shape, *call.args[1:]], call.attrs))

    def round_all(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        return rewrite_blocks(
            relax.BlockBuilder(module), lambda block: [type(block)(list(map(rounded, block.bindings)))]
        )

    return tvm.transform.module_pass(round_all, 0, "RoundUpAllocations")


def _power_of_two(size: tvm.ir.Expr) -> tvm.ir.Expr:
    if isinstance(size, tirx.IntImm):
        return size
    one = tirx.IntImm("int64", 1)
    return one << (64 - tirx.clz(tirx.max(size - 1, one)).astype("int64"))


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def return_freed_memory(resident_before: int, forget: bool = False) -> None:
    """Importers leave weights in reference cycles, and glibc keeps what is freed inside its heap.

    `forget` also drops what the compiler remembers of expressions, which for a large graph is hundreds of MB.
    """
    if resident_bytes() - resident_before > _WORTH_A_COLLECTION:
        ours = (
            m for name, m in list(sys.modules.items()) if name.startswith(("apollo_tvm.", "relay_passes."))
        )
        for each in (value for module in ours for value in vars(module).values()) if forget else ():
            if isinstance(each, functools._lru_cache_wrapper) and each.cache_info().maxsize:
                each.cache_clear()
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
