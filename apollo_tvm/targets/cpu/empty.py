"""Skip a kernel that has nothing to write. Its other axes may be too long to walk."""

from __future__ import annotations

import functools
import operator

import tvm
from tvm import tirx

from apollo_tvm.targets.target import ALWAYS_RUNS, OUTPUTS
from apollo_tvm.tir_passes.tile_loops import touches


def SkipEmpty(sees_writes: bool = True) -> tvm.transform.Pass:
    """Before: `for i in range(n): for j in range(m): y[i, j] = ...`. After: `if n * m > 0: ...`.

    TVM's own code may write through calls, so it is skipped only if all its tensors are empty.
    """

    def skip(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        lengths = (n for each in function.params if tirx.is_buffer_var(each) for n in each.shape)
        if ALWAYS_RUNS in function.attrs or all(isinstance(n, tirx.IntImm) and n.value for n in lengths):
            return function
        written = set(filter(tirx.is_buffer_var, function.params))
        if OUTPUTS in function.attrs:
            written = set(list(function.params)[-int(function.attrs[OUTPUTS]) :])
        elif sees_writes:
            written = {touch.buffer for touch in touches(function.body) if touch.writes}
        sizes = [
            functools.reduce(operator.mul, (n.astype("int64") for n in buffer.shape), tirx.const(1, "int64"))
            for buffer in function.params
            if buffer in written
        ]
        if not sizes or any(isinstance(size, tirx.IntImm) and size.value for size in sizes):
            return function
        condition = tirx.any(*(size > 0 for size in sizes))
        return function.with_body(tirx.IfThenElse(condition, function.body, None))

    return tirx.transform.prim_func_pass(skip, opt_level=0, name="SkipEmpty")
