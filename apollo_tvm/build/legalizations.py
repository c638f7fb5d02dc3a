"""Tell whether a user has registered code of their own for an operator, which no key of the cache holds."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any


def legalizations_are_stock() -> bool:
    """Whether every operator is legalized by TVM's own code. It is, if TVM has not even been imported."""
    if "tvm.relax" not in sys.modules:
        return True
    tvm, ffi = sys.modules["tvm"], sys.modules["tvm_ffi"]
    rules = (tvm.ir.Op.get(name).get_attr("FLegalize") for name in tvm.ir.Op.list_op_names())
    with ThreadPoolExecutor(1) as apart:  # a profiler of this thread must not be disturbed
        files = apart.submit(lambda: {code.co_filename for rule in rules for code in _code_of(rule)}).result()
    folders = [Path(str(package.__file__)).parent for package in (tvm, ffi)]
    return all(any(map(Path(file).is_relative_to, folders)) for file in files)


def _code_of(rule: Any) -> Iterator[CodeType]:
    """The Python behind a packed function, and the functions that it closes over.

    TVM does not hand it back. So it is called, and stopped before its first line.
    """
    entered: list[Any] = []

    def stop(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            entered.extend([frame.f_code, *frame.f_locals.values()])
            raise TypeError

    if rule is not None:
        with suppress(TypeError):  # which one in C++ raises too
            sys.setprofile(stop)
            rule(0, 0)
        sys.setprofile(None)
    yield from entered[:1]
    yield from (each.__code__ for each in entered if isinstance(each, FunctionType))
