"""Build a kernel's candidates into files, and describe how a worker is to call them."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from apollo_tvm.build.link import link
from apollo_tvm.lower.kernels import Argument, KernelTable
from apollo_tvm.plan.choices import Choice, Site
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.schedule.packing import Packing
from apollo_tvm.targets.target import Target
from relay_passes.expr.index import Size
from relay_passes.expr.scalar import Buffer, Weight, is_float
from relay_passes.refusal import Refusal


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    size: int
    file: Path | None = None
    """Its contents, as bytes; None for one that a kernel writes."""
    is_weight: bool = False


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[int | Tensor, ...]


@dataclass(frozen=True)
class Runnable:
    library: Path
    calls: tuple[Call, ...]
    fatbins: Mapping[str, bytes] = field(compare=False)


@dataclass(frozen=True)
class Job:
    """Check the candidates against the first, and time them all in turns."""

    candidates: Sequence[Runnable]
    results: Sequence[Tensor]
    rounds: int
    cold_weights: bool
    """Whether the model's weights outgrow the caches, so that each call finds them in memory."""


class Builder:
    """For one site. Its inputs are random, and integers are 0, which is a valid index."""

    def __init__(self, site: Site, target: Target, folder: Path) -> None:
        self._target, self._folder = target, folder / site.key
        self._folder.mkdir(exist_ok=True)
        self._table = KernelTable(target, timed=True)
        self._written = {buffer for stage in site.stages for buffer in stage.mdh.outputs}
        self._tensors: dict[Buffer | Packing, Tensor] = {}
        self._built: dict[tuple[str, ...], Runnable] = {}
        self._lock = threading.Lock()
        self.results = [self._tensor(buffer) for buffer in site.outputs]

    def build(self, choices: Sequence[Choice]) -> list[Runnable | Refusal]:
        """Python schedules the next candidate while LLVM compiles the last."""
        with self._lock, ThreadPoolExecutor(core_count()) as pool:
            pending = [pool.submit(self._runnable, self._launches(choice)) for choice in choices]
            return [each.result() for each in pending]

    def _launches(self, choice: Choice) -> list[Call] | Refusal:
        if isinstance(calls := self._table.calls(choice), Refusal):
            return calls
        return [Call(c.name, tuple(map(self._argument, (*c.arguments, *c.outputs)))) for c in calls]

    def _runnable(self, calls: list[Call] | Refusal) -> Runnable | Refusal:
        if isinstance(calls, Refusal):
            return calls
        names = tuple(call.function for call in calls)
        if names not in self._built:
            modules = [
                self._target.lower_kernel(self._table.functions[name]) for name in dict.fromkeys(names)
            ]
            path = self._folder / f"{self._folder.name}-{'-'.join(names)}.so"
            library = link(modules, self._target)
            path.write_bytes(library.code)
            self._built[names] = Runnable(path, (), library.fatbins)
        return replace(self._built[names], calls=tuple(calls))

    def _argument(self, argument: Argument) -> int | Tensor:
        return argument.hint if isinstance(argument, Size) else self._tensor(argument)

    def _tensor(self, source: Buffer | Packing) -> Tensor:
        if source not in self._tensors:
            buffer = source.buffer if isinstance(source, Packing) else source
            file = None
            if source not in self._written:
                array = self._contents(source)
                file = self._folder / f"{len(self._tensors)}.bin"
                array.tofile(file)
            name = f"{self._folder.name}.{len(self._tensors)}"
            self._tensors[source] = Tensor(
                name, buffer.dtype, buffer.size.hint, file, isinstance(buffer, Weight)
            )
        return self._tensors[source]

    def _contents(self, source: Buffer | Packing) -> np.ndarray:
        if isinstance(source, Packing):
            return source.array({b: np.fromfile(str(self._tensor(b).file), b.dtype) for b in source.sources})
        random = np.random.default_rng(len(self._tensors))
        values = random.standard_normal(source.size.hint, np.float32)
        if is_float(source.dtype):
            return (values / 16 if isinstance(source, Weight) else values).astype(source.dtype)
        return (values > -1) if source.dtype == "bool" else np.zeros(source.size.hint, source.dtype)
