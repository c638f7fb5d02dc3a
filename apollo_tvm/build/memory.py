"""Keep a model's memory bounded."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

import psutil
import tvm
from tvm import relax, tirx

from apollo_tvm.runtime.heap import trim_heap
from relay_passes.bindings import Editor, entry_functions, op_name, rewrite_bindings, rewrite_blocks
from relay_passes.expr.index import Index

_WORTH_A_COLLECTION = 32 << 20  # bytes; a full collection takes longer than a small compile


def KeepStorageInScope() -> tvm.transform.Pass:
    """TVM's plan reuses a branch's storage in the other branch, or after both, where it may not exist.

    Such a tensor gets memory of its own.
    """

    def strays(body: relax.SeqExpr, visible: set[relax.Var]) -> Iterator[relax.Var]:
        for binding in (binding for block in body.blocks for binding in block.bindings):
            if isinstance(value := binding.value, relax.If):
                for branch in (value.true_branch, value.false_branch):
                    yield from strays(branch, set(visible))
            elif op_name(value) == "memory.alloc_storage":
                visible.add(binding.var)
            elif op_name(value) == "memory.alloc_tensor" and value.args[0] not in visible:
                yield binding.var

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        found = {each for _, function in entry_functions(module) for each in strays(function.body, set())}

        def own(_: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
            return relax.op.builtin.alloc_tensor(*value.args[2:5]) if variable in found else None

        return rewrite_bindings(module, own) if found else module

    return tvm.transform.module_pass(run, 0, "KeepStorageInScope")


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


def forget_expressions() -> None:
    """Empty the compiler's caches of expressions, which would otherwise grow with every model."""
    ours = (m for name, m in list(sys.modules.items()) if name.startswith(("apollo_tvm.", "relay_passes.")))
    for each in (value for owner in (*ours, Index) for value in list(vars(owner).values())):
        if isinstance(each, functools._lru_cache_wrapper) and each.cache_info().maxsize:
            each.cache_clear()


def return_freed_memory(resident_before: int, only_young: bool = False) -> None:
    """Give memory back to the system, if the process has grown much."""
    if resident_bytes() - resident_before > _WORTH_A_COLLECTION:
        trim_heap(1 if only_young else 2)
