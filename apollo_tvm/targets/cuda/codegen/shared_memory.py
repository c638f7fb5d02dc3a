"""Place a kernel's shared buffers in one array. Those of scopes that are never open together overlap."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.codegen.instructions import number
from apollo_tvm.codegen.threads import SHARED
from apollo_tvm.targets.cuda.codegen.chunks import WIDEST_ACCESS
from relay_passes.expr.scalar import bytes_of


def shared_bytes(statement: tirx.Stmt) -> int:
    return _place(statement, 0, {})


def in_one_array(body: tirx.Stmt) -> tirx.Stmt:
    offsets: dict[Any, int] = {}
    size = _place(body, 0, offsets)
    if not offsets:
        return body
    array = declare("shared", "uint8", [number(size, "int32")], SHARED, max(map(_alignment, offsets)))

    def view(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        if allocation.buffer not in offsets:
            return allocation
        return tirx.DeclBuffer(allocation.buffer, data=tirx.address_of(array[offsets[allocation.buffer]]))

    return tirx.stmt_seq(tirx.AllocBuffer(array), tvm_ffi.structural_map(body, (tirx.AllocBuffer, view)))


def _place(statement: tirx.Stmt | None, start: int, offsets: dict[Any, int]) -> int:
    """As on a stack; returns its greatest height."""
    highest = start
    for each in tirx.stmt_list(statement) if statement is not None else ():
        if isinstance(each, tirx.AllocBuffer) and each.buffer.scope() == SHARED:
            offsets[each.buffer] = start = start + -start % _alignment(each.buffer)
            start += int(each.buffer.shape[0]) * bytes_of(str(each.buffer.dtype))
            highest = max(highest, start)
        elif isinstance(each, tirx.For):
            highest = max(highest, _place(each.body, start, offsets))
        elif isinstance(each, tirx.IfThenElse):
            highest = max(
                highest, *(_place(case, start, offsets) for case in (each.then_case, each.else_case))
            )
    return highest


def _alignment(buffer: Any) -> int:
    return max(int(buffer.data_alignment), WIDEST_ACCESS)
