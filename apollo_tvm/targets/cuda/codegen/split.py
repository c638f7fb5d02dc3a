"""Split a launch into host and device code, in time that is linear in the kernel's length.

TVM's pass inlines each `Bind` into the later ones, in case a launch's extent needs it, and walks
the results as trees. A chain of values that are each used twice then takes exponential time.
"""

from __future__ import annotations

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx

from apollo_tvm.targets.cuda.codegen.writer import THREAD
from relay_passes.expr.parse import dtype_of

_HIDDEN = "apollo.hidden"


def SplitLaunches() -> tvm.transform.Pass:
    """While TVM splits, a thread's `v = value` reads `v = hidden(); evaluate(value)`."""
    passes = [_in_threads(_hide), tirx.transform.SplitHostDevice(), _in_threads(_reveal)]
    return tvm.transform.Sequential(passes, name="SplitLaunches")


def _in_threads(change: Callable[[tirx.SeqStmt], tirx.Stmt]) -> tvm.transform.Pass:
    def in_thread(launch: tirx.AttrStmt) -> tirx.Stmt:
        if launch.attr_key != "thread_extent" or launch.node.thread_tag != THREAD:
            return launch
        return tvm_ffi.structural_map(launch, (tirx.SeqStmt, change))

    def rewrite(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, in_thread)))

    return tirx.transform.prim_func_pass(rewrite, opt_level=0, name=change.__name__)


def _hide(sequence: tirx.SeqStmt) -> tirx.Stmt:
    statements = []
    for each in sequence.seq:
        if isinstance(each, tirx.Bind) and not isinstance(each.var.ty, tvm.ir.PointerType):
            hidden = tirx.call_extern(dtype_of(each.var), _HIDDEN, each.value)
            statements += [
                tirx.Bind(each.var, tirx.call_extern(dtype_of(each.var), _HIDDEN)),
                tirx.Evaluate(hidden),
            ]
        else:
            statements.append(each)
    return tirx.SeqStmt(statements)


def _reveal(sequence: tirx.SeqStmt) -> tirx.Stmt:
    statements: list[tirx.Stmt] = []
    for each in sequence.seq:
        call = each.value if isinstance(each, tirx.Evaluate) else None
        if (
            isinstance(call, tvm.ir.Call)
            and call.op.name == "tirx.call_extern"
            and call.args[0].value == _HIDDEN
        ):
            statements[-1] = tirx.Bind(statements[-1].var, call.args[1])
        else:
            statements.append(each)
    return tirx.SeqStmt(statements)
