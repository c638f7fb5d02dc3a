"""Compile a module's CPU kernels to object files, in parallel, unless the cache has them."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from tvm import tirx

from apollo_tvm.build.cache import Cache
from apollo_tvm.build.keys import kernel_key
from apollo_tvm.build.link import KernelObject
from apollo_tvm.build.scratch import bytes_written_by
from apollo_tvm.progress import counted
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.targets.target import Target


class ObjectFiles(ThreadPoolExecutor):
    """LLVM's threads. They work on the first kernels while Python, on a core of its own, writes the next."""

    def __init__(self, target: Target, cache: Cache | None) -> None:
        super().__init__(max(core_count() - 1, 1))
        self._target, self._cache = target, cache
        self._started: dict[str, Future[bytes]] = {}
        self._waiting: dict[str, tirx.PrimFunc] = {}

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)

    def start(self, function: tirx.PrimFunc) -> str:
        """Begin to compile a kernel, and return its key."""
        if (key := kernel_key(function, self._target)) not in self._started:
            self._started[key], self._waiting[key] = self.submit(self._code, function, key), function
        return key

    def wait(self) -> None:
        """Take the kernels that no thread has begun, from the last one back, and wait for the others."""
        for key in counted("compiling kernels", list(reversed(self._waiting))):
            function = self._waiting.pop(key)
            if self._started[key].cancel():
                self._started[key] = Future()
                self._started[key].set_result(self._code(function, key))
        wait(self._started.values())

    def of(self, kernels: Sequence[tirx.PrimFunc]) -> list[KernelObject]:
        keys = {str(each.attrs["global_symbol"]): self.start(each) for each in kernels}
        self.wait()
        return [KernelObject(name, _symbol(key), self._started[key].result()) for name, key in keys.items()]

    def _code(self, function: tirx.PrimFunc, key: str) -> bytes:
        code = self._cache.kernel(key) if self._cache else None
        if code is None:
            lowered = self._target.lower_kernel(function.with_attr("global_symbol", _symbol(key)))
            code = bytes_written_by(lowered, "o")
            if self._cache:
                self._cache.add_kernel(key, code)
        return code


def _symbol(key: str) -> str:
    """A kernel's own name would not do, since it holds its place in one model."""
    return f"kernel_{key[:32]}"
