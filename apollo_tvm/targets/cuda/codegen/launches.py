"""Read the launches out of a kernel's host code, so that the runtime can make them without that code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import tirx

from apollo_tvm.targets.target import DeviceLaunch


def launches_of(split: tvm.IRModule, name: str, fatbin: bytes) -> list[DeviceLaunch] | None:
    """`split` has the host function `name` and its device functions. None if that does more than launch."""
    host, launches = split[name], []
    numbers = {each: n for n, each in enumerate(host.params)}
    for call in _statements(host.body):
        if not isinstance(call, tvm.ir.Call) or call.op.name != "tirx.call_ffi_kernel":
            return None
        entry, *rest = call.args
        count = len(split[entry.value].params)
        given, (blocks, threads, *shared) = [_parameter(each) for each in rest[:count]], rest[count:]
        if not all(each in numbers for each in given):
            return None
        arguments = [numbers[each] for each in given]
        launches.append(
            DeviceLaunch(fatbin, entry.value, blocks, int(threads), sum(map(int, shared)), arguments)
        )
    return launches


def _statements(body: tirx.Stmt) -> Iterator[Any]:
    """A launch's only condition is that its grid is not empty, which the runtime tests too."""
    for each in tirx.stmt_list(body):
        if isinstance(each, tirx.IfThenElse):
            yield from _statements(each.then_case)
        else:
            yield each.value if isinstance(each, tirx.Evaluate) else each


def _parameter(argument: Any) -> Any:
    """A size, or the buffer whose address this is."""
    return argument.args[0] if isinstance(argument, tvm.ir.Call) else argument
