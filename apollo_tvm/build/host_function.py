"""Generate the host side of a model that is only a list of kernels: the tables of `c/launches.h`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from apollo_tvm.build.launch_list import KernelLaunch, LaunchList
from apollo_tvm.frontend.sizes.requirements import formula_of
from apollo_tvm.progress import counted
from apollo_tvm.runtime.description import ARITHMETIC, c_table, c_value, given_sizes, size_variables
from apollo_tvm.runtime.model_file import ALIGNMENT
from apollo_tvm.runtime.native import memory_of
from apollo_tvm.runtime.program import DistinctWeights
from apollo_tvm.runtime.requirements import Requirements
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.targets.target import DeviceLaunch, Target
from relay_passes.bindings import is_constant, known_shape, packed_name
from relay_passes.derived_sizes import derived_sizes
from relay_passes.effects import IDENTITY, REMEMBER
from relay_passes.expr.index import Index, Size, product
from relay_passes.expr.parse import Unreadable, dtype_of, parse_shape, parse_size
from relay_passes.expr.term import find, substitute

SMALL_BYTES = 16 << 10  # smaller constants lie together in one weight, since each weight costs time to load
_ENTRY = """
typedef struct { int64_t type; const void* value; } Any;
int __tvm_ffi_apollo_launches(void* self, void* arguments, int count, Any* result) {
  return *result = (Any){1, &list}, 0; /* an integer, to TVM */
}
"""


@dataclass(frozen=True)
class HostFunction:
    source: str
    weights: tuple[tvm.runtime.Tensor, ...]


def host_function(
    fused: tvm.IRModule, kernels: Mapping[str, tirx.PrimFunc], needs: Requirements, target: Target
) -> HostFunction | None:
    """None if the model needs the virtual machine: for a branch, a fallback, or a size from data."""
    listed = LaunchList(fused["main"])
    if not _only_name_sizes(listed.others, fused["main"]) or any(
        each.kernel not in (*kernels, REMEMBER) for each in listed.launches
    ):
        return None
    try:
        if target.has_object_files:
            return _Writer(fused, listed, needs).function()
        return _DeviceWriter(fused, listed, needs, kernels, target).function()
    except Unreadable:
        return None


def _only_name_sizes(bindings: Sequence[relax.Binding], function: relax.Function) -> bool:
    """Whether they just define new sizes in terms of others. Any other `match_cast` is a check."""
    shapes = {
        b.var for b in bindings if packed_name(b.value) == IDENTITY and isinstance(b.var.ty, relax.ShapeType)
    }
    casts = [b for b in bindings if isinstance(b, relax.MatchCast) and b.value in shapes]
    named = [length for each in casts for length in each.ty.values or ()]
    given = {length for each in function.params for length in each.ty.shape.values}
    is_new = len({n for n in named if isinstance(n, tirx.Var)} - given) == len(named)
    return is_new and len(shapes) + len(casts) == len(bindings)


class _Writer:
    def __init__(self, fused: tvm.IRModule, listed: LaunchList, needs: Requirements) -> None:
        self._listed, self._needs, self._derived = listed, needs, derived_sizes(fused)
        self._inputs = {parameter: n for n, parameter in enumerate(fused["main"].params)}
        self._given = find([n for each in self._inputs for n in parse_shape(each.ty.shape.values)], Size)
        self._known = {self._given[n] for n in given_sizes(needs)}
        self._buffers = listed.buffers(
            lambda x: product(self._shape(x)).hint * tvm.DataType(dtype_of(x)).itemsize
        )
        self._written = {x for each in listed.launches for x in each.writes}
        self._lengths: list[Index] = []
        self._runs: dict[tuple[Index, ...], int] = {}
        self._places: dict[relax.Expr, int] = {}
        self._rows: list[list[object]] = []
        self._small, self._distinct = bytearray(ALIGNMENT), DistinctWeights()
        self._weights: dict[tvm.runtime.Tensor, int] = {}

    def function(self) -> HostFunction:
        listed = self._listed
        launches = [
            [kernel, len(numbers), c_table("int", ([n] for n in numbers))]
            for each in listed.launches
            for kernel, numbers in self._steps(each)
        ]
        results = [[self._place(each)] for each in listed.results]
        if any(map(is_constant, listed.results)) or len(set(listed.results)) < len(results):
            raise Unreadable("a result has no memory of its own")
        counts = (
            len(self._lengths),
            len(set(self._buffers.values())),
            len(self._rows),
            len(launches),
            len(results),
        )
        tables = c_table("Place", self._rows), c_table("Launch", launches), c_table("int", results)
        fields = ", ".join(map(str, (*counts, int(listed.is_tuple), *tables, *self._more_fields())))
        lines = [
            '#include "launches.h"',
            ARITHMETIC,
            *self._declarations(),
            "static void work_out(const apollo_tensor* inputs, int64_t* lengths) {",
            *size_variables(self._needs),
            *(f"*lengths++ = {c_value(formula_of(each, self._given))};" for each in self._lengths),
            f"}}\nstatic const LaunchList list = {{work_out, {fields}}};",
            _ENTRY,
        ]
        return HostFunction(
            "\n".join(lines), (tvm.runtime.tensor(np.frombuffer(self._small, np.uint8)), *self._weights)
        )

    def _steps(self, launch: KernelLaunch) -> Iterator[tuple[str, list[int]]]:
        """The rows of the table for one kernel: how C names what runs, and its arguments."""
        yield "0" if launch.kernel == REMEMBER else f"__tvm_ffi_{launch.kernel}", self._arguments(launch)

    def _declarations(self) -> list[str]:
        names = dict.fromkeys(each.kernel for each in self._listed.launches)
        return [f"int __tvm_ffi_{name}(void);" for name in names if name != REMEMBER]

    def _more_fields(self) -> list[object]:
        return []

    def _arguments(self, launch: KernelLaunch) -> list[int]:
        return [*map(self._length, launch.sizes), *map(self._place, (*launch.reads, *launch.writes))]

    def _length(self, size: tvm.ir.Expr) -> int:
        return ~self._run(self._sizes([parse_size(size)]))

    def _sizes(self, lengths: Sequence[Index]) -> tuple[Index, ...]:
        """Lengths in terms of those of the inputs."""
        while not self._derived.keys().isdisjoint(sizes := find(lengths, Size)):
            lengths = substitute(lengths, self._derived)
        if not self._known.issuperset(sizes):
            raise Unreadable("a size is no input's")
        return tuple(lengths)

    def _shape(self, tensor: relax.Expr) -> tuple[Index, ...]:
        if (shape := known_shape(tensor)) is None:
            raise Unreadable("it is no tensor of a known shape")
        return self._sizes(parse_shape(shape))

    def _run(self, lengths: tuple[Index, ...]) -> int:
        """Where these stand, one after the other, among the lengths that each call works out."""
        if lengths not in self._runs:
            self._runs[lengths] = len(self._lengths)
            self._lengths += lengths
        return self._runs[lengths]

    def _place(self, tensor: relax.Expr) -> int:
        if (tensor := self._listed.home(tensor)) not in self._places:
            shape, self._places[tensor] = self._shape(tensor), len(self._rows)
            dtype = tvm.DataType(dtype_of(tensor))
            self._rows.append(
                [*self._home(tensor), self._run(shape), len(shape), int(dtype.type_code), dtype.bits]
            )
        return self._places[tensor]

    def _home(self, tensor: relax.Expr) -> tuple[str, int, int]:
        if tensor in self._inputs:
            return "INPUT", self._inputs[tensor], 0
        if tensor in self._buffers:
            return "BUFFER", self._buffers[tensor], 0
        if tensor in self._written:
            return "RESULT", next(n for n, each in enumerate(self._listed.results) if each.same_as(tensor)), 0
        if not is_constant(tensor):
            raise Unreadable("no kernel writes it")
        content = memory_of(tensor.value) if 0 not in tensor.value.shape else b""
        if len(content) > SMALL_BYTES:
            return (
                "WEIGHT",
                self._weights.setdefault(self._distinct.same_as(tensor.value), 1 + len(self._weights)),
                0,
            )
        start = len(self._small) if content else 0
        self._small += bytes(content) + bytes(-len(content) % ALIGNMENT)
        return "WEIGHT", 0, start


class _DeviceWriter(_Writer):
    """Once a GPU's list has begun nothing can refuse the call, so nothing is remembered to take it back."""

    def __init__(
        self,
        fused: tvm.IRModule,
        listed: LaunchList,
        needs: Requirements,
        kernels: Mapping[str, tirx.PrimFunc],
        target: Target,
    ) -> None:
        super().__init__(fused, listed, needs)
        self._kernels, self._launches = kernels, dict[str, Sequence[DeviceLaunch]]()
        with ThreadPoolExecutor(core_count()) as pool:
            pending = {name: pool.submit(target.device_launches, each) for name, each in kernels.items()}
            for name in counted("compiling kernels", list(pending)):
                if (launches := pending[name].result()) is None:
                    raise Unreadable("a kernel needs host code")
                self._launches[name] = launches
        self._entries = {each.name: each for launches in self._launches.values() for each in launches}

    def _steps(self, launch: KernelLaunch) -> Iterator[tuple[str, list[int]]]:
        for each in self._launches.get(launch.kernel, ()):
            given = dict(zip(self._kernels[launch.kernel].params, launch.sizes, strict=False))
            blocks = tvm_ffi.structural_map(each.blocks, (tirx.Var, given.__getitem__), order="pre")
            arguments, number = self._arguments(launch), list(self._entries).index(each.name)
            yield f"gpu_kernels + {number}", [self._length(blocks), *(arguments[n] for n in each.arguments)]

    def _declarations(self) -> list[str]:
        codes = {
            code: n for n, code in enumerate(dict.fromkeys(each.code for each in self._entries.values()))
        }
        rows = (
            f'{{fatbin{codes[each.code]}, "{each.name}", {each.threads}, {each.shared_bytes}}},'
            for each in self._entries.values()
        )
        escaped = {n: "\\x" + code.hex(" ").replace(" ", "\\x") for code, n in codes.items()}
        return [
            *(f'static const _Alignas(16) char fatbin{n}[] = "{text}";' for n, text in escaped.items()),
            f"static const GpuKernel gpu_kernels[] = {{{''.join(rows)} {{0}}}};",
        ]

    def _more_fields(self) -> list[object]:
        return ["gpu_kernels", len(self._entries)]
