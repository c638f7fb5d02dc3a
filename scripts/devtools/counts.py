"""Count CUDA launches and global-memory bytes, beside stock TVM's. Nothing runs."""

from __future__ import annotations

import math
from typing import Any

import onnx
import tvm
import tvm_ffi
from rich import box
from rich.table import Table
from tvm import relax, s_tir
from tvm.relax.backend.cuda import legalize_passes, library_dispatch_passes
from tvm.relax.frontend.onnx import from_onnx

from apollo_tvm.bench.workloads import SUBGRAPHS
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.targets.target import Target
from relay_passes.bindings import called_function
from relay_passes.expr.scalar import bytes_of


def counts_table(target: Target) -> Table:
    table = Table("sub-graph", "kernels", "stock", "MB", "stock", box=box.MARKDOWN)
    for name, make in SUBGRAPHS.items():
        model = make().to_onnx()
        ours, stock = our_counts(model, target), stock_counts(model, target)
        table.add_row(name, str(ours[0]), str(stock[0]), f"{ours[1] / 1e6:.1f}", f"{stock[1] / 1e6:.1f}")
    return table


def our_counts(model: onnx.ModelProto, target: Target) -> tuple[int, int]:
    kernels = Plan.of(fuse(to_relax(model)[0], target, Options())).kernels
    return len(kernels), sum(kernel.bytes_moved for kernel in kernels)


def stock_counts(model: onnx.ModelProto, target: Target) -> tuple[int, int]:
    """A function's arguments count once, and its global scratch buffers twice: written, then read."""
    passes = [*library_dispatch_passes(target.spec), *legalize_passes(target.spec)]
    module = target.run([*passes, relax.transform.RewriteDataflowReshape()], from_onnx(model))
    calls = (binding.value for block in module["main"].body.blocks for binding in block.bindings)
    kernels = size = 0
    for function in filter(None, (called_function(module, call) for call in calls)):
        built = tvm.tirx.build(function.with_attr("global_symbol", "counted"), target.spec)
        kernels += (
            built.imports[0].inspect_source("cuda").count('extern "C" __global__') // 2
        )  # declared first
        size += sum(map(_bytes, function.params)) + 2 * sum(map(_bytes, _global_scratch(function)))
    return kernels, size


def _global_scratch(function: tvm.tirx.PrimFunc) -> list[Any]:
    buffers: list[Any] = []
    tvm_ffi.structural_walk(function.body, (s_tir.SBlock, lambda block: buffers.extend(block.alloc_buffers)))
    return [buffer for buffer in buffers if buffer.scope() == "global"]


def _bytes(buffer: Any) -> int:
    return math.prod(map(int, buffer.shape)) * bytes_of(str(buffer.dtype))
