"""Keep the launches of TVM's own operators within CUDA's limits."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen.threads import barrier
from apollo_tvm.targets.cuda.codegen.lower import launch

MOST_BLOCKS = 65535  # along y and along z
_LIMITED = ("blockIdx.y", "blockIdx.z")


def BoundGrids() -> tvm.transform.Pass:
    """Before: `for y in blocks(n)`. After: `for b in blocks(min(n, 65535)): for y in range(b, n, 65535)`."""

    def attribute(node: tirx.AttrStmt) -> tirx.Stmt:
        is_launch = node.attr_key == "thread_extent"
        return _bounded(node, node.node.thread_tag, node.node.var, node.value) if is_launch else node

    def loop(node: tirx.For) -> tirx.Stmt:
        binding = node.thread_binding
        return node if binding is None else _bounded(node, binding.thread_tag, node.loop_var, node.extent)

    def bound(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        return function.with_body(
            tvm_ffi.structural_map(function.body, [(tirx.AttrStmt, attribute), (tirx.For, loop)])
        )

    return tirx.transform.prim_func_pass(bound, opt_level=0, name="BoundGrids")


def _bounded(node: Any, tag: str, variable: tirx.Var, extent: Any) -> tirx.Stmt:
    if tag not in _LIMITED or (isinstance(extent, tirx.IntImm) and extent.value <= MOST_BLOCKS):
        return node
    block, turn = (tirx.Var(name, variable.ty) for name in ("block", "turn"))
    body = tirx.stmt_seq(tirx.Bind(variable, turn * MOST_BLOCKS + block), node.body, barrier())
    turns = tirx.truncdiv(extent - block + (MOST_BLOCKS - 1), MOST_BLOCKS).astype(turn.ty)
    return launch(
        block, tirx.min(extent, MOST_BLOCKS), tag, tirx.For(turn, turn * 0, turns, tirx.ForKind.SERIAL, body)
    )
