"""Turn planned tile loops into PrimFuncs, once for each distinct structure."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.frontend.digest import digest
from apollo_tvm.lower.numbers import way_back
from apollo_tvm.lower.packed_rows import Frame
from apollo_tvm.lower.stitching import (
    BRANCHES,
    marked_for_stitching,
    stitched_in_memory,
    stitched_in_parallel,
)
from apollo_tvm.mdh.anonymous import anonymous
from apollo_tvm.mdh.canonical import Form, form_of
from apollo_tvm.mdh.structure import exact_key
from apollo_tvm.runtime.plan import Launch
from apollo_tvm.schedule.function import Scheduled
from apollo_tvm.schedule.layout import TileGroup
from apollo_tvm.schedule.packing import Packing
from apollo_tvm.schedule.tile_loop import UnknownRow
from apollo_tvm.targets.target import KERNEL, OUTPUTS, STRUCTURE, Target
from relay_passes.expr.index import Size
from relay_passes.expr.scalar import Buffer, Checked, Constant, Passed
from relay_passes.expr.term import Term, substitute
from relay_passes.needed.packed import Packed
from relay_passes.refusal import Refusal

Argument = Size | Buffer | Packing


@dataclass(frozen=True)
class KernelCall:
    name: str
    launch: Launch
    arguments: Sequence[Argument]
    outputs: Sequence[Buffer]


class KernelTable:
    """The twelve layers of a BERT cost one: groups that differ only in buffers share code."""

    def __init__(self, target: Target, staged: bool = False, timed: bool = False) -> None:
        """`staged` keeps `functions` as they were before stitching. That is still tried, for its refusals.

        Kernels that are only `timed` run on made-up numbers, and so do not check their divisors.
        """
        self.functions: dict[str, tirx.PrimFunc] = {}
        self.passed: dict[TileGroup, dict[Constant, Passed]] = {}
        """For some tile loops, the numbers that are arguments and not part of the code."""
        self._target, self._staged, self._timed = target, staged, timed
        self._unstitched: dict[tirx.PrimFunc, tirx.PrimFunc] = {}
        self._shared: dict[TileGroup, Scheduled | Refusal] = {}
        self._lowered: dict[TileGroup, Scheduled | Refusal] = {}
        self._packed: dict[Any, tirx.PrimFunc | Refusal] = {}
        self._framed: dict[tuple[tirx.PrimFunc, Frame], tirx.PrimFunc] = {}
        self._names: dict[tirx.PrimFunc, str] = {}

    def lower(self, group: TileGroup) -> Scheduled | Refusal:
        """Run Layers I and II on a tile loop. The result's buffers are those of `group`."""
        if group not in self._lowered:
            self._lowered[group] = self._with_own_buffers(group, self.passed.get(group, {}))
        return self._lowered[group]

    def _with_own_buffers(self, group: TileGroup, passed: Mapping[Constant, Passed]) -> Scheduled | Refusal:
        mdhs = (stage.mdh.rewritten(_unchecked) if self._timed else stage.mdh for stage in group.stages)
        structure, own = anonymous(
            [mdh.substituted(passed) if passed else mdh for mdh in mdhs], group.outputs
        )
        stages = tuple(
            replace(stage, mdh=mdh) for stage, mdh in zip(group.stages, structure.stages, strict=True)
        )
        key = TileGroup(stages, structure.outputs, group.parameters)
        if key not in self._shared:
            self._shared[key] = self._stitched(key)
        if isinstance(lowered := self._shared[key], Refusal):
            return lowered
        own |= way_back(passed)
        packings = [replace(p, value=substitute([p.value], own)[0]) for p in lowered.packings]
        inputs = [own.get(buffer, buffer) for buffer in lowered.inputs]
        return replace(lowered, inputs=inputs, outputs=group.outputs, packings=packings)

    def _stitched(self, group: TileGroup) -> Scheduled | Refusal:
        try:
            scheduled = self._target.schedule(group)
        except UnknownRow as reason:
            return Refusal("neighbour", str(reason))
        scheduled = replace(scheduled, key=exact_key([scheduled.sizes, scheduled.inputs, group]))
        if len(group.stages) == 1:  # there is nothing to split, so it stands even if it spills
            return replace(scheduled, function=self._target.fitted(scheduled.function)[0])
        function, refusal = stitched_in_memory(scheduled.function, self._target)
        if self._staged:
            self._unstitched[function] = marked_for_stitching(scheduled.function)
        return refusal or replace(scheduled, function=function)

    def calls(self, loops: Sequence[TileGroup]) -> list[KernelCall] | Refusal:
        """One launch for each tile loop."""
        calls = []
        for loop in loops:
            lowered = self.lower(loop)
            call = lowered if isinstance(lowered, Refusal) else self.call([loop], [lowered])
            if isinstance(call, Refusal):
                return call
            calls.append(call)
        return calls

    def function(
        self, branches: Sequence[Scheduled | Refusal], packed: Packed | None = None
    ) -> tirx.PrimFunc | Refusal:
        """The code of one launch, still without a name. Layer III makes it, if there are several branches."""
        lowered = [each for each in branches if isinstance(each, Scheduled)]
        if len(lowered) < len(branches):
            return next(each for each in branches if isinstance(each, Refusal))
        arguments, outputs, wiring = _wired(lowered)
        functions = tuple(branch.function for branch in lowered)
        if (functions, wiring) not in self._packed:
            function, refusal = functions[0], None
            if functions[1:]:
                function, refusal = stitched_in_parallel(_joined(functions, wiring), self._target)
            if self._staged:
                parts = [self._unstitched.get(each, each) for each in functions]
                function = _joined(parts, wiring).with_attr(BRANCHES, len(parts)) if parts[1:] else parts[0]
            key = digest([repr(wiring), *(branch.key for branch in lowered)])
            marks = {KERNEL: True, STRUCTURE: key, OUTPUTS: len(outputs)}
            self._packed[functions, wiring] = refusal or function.with_attr(marks)
        function, frame = self._packed[functions, wiring], _frame(packed, arguments, outputs)
        if frame is None or isinstance(function, Refusal):
            return function
        if (function, frame) not in self._framed:
            self._framed[function, frame] = frame.around(function)
        return self._framed[function, frame]

    def call(
        self, groups: Sequence[TileGroup], branches: Sequence[Scheduled], packed: Packed | None = None
    ) -> KernelCall | Refusal:
        """One launch of these tile loops. Its code is added to `functions`."""
        if isinstance(function := self.function(branches, packed), Refusal):
            return function
        if function not in self._names:
            forms = dict.fromkeys(
                form_of(stage.mdh).name.lower() for group in groups for stage in group.stages
            )
            name = self._names[function] = "_".join([*list(forms)[:2], str(len(self.functions))])
            self.functions[name] = function.with_attr("global_symbol", name)
        (arguments, outputs, _), found = _wired(branches), self._names[function]
        if frame := _frame(packed, arguments, outputs):
            arguments = [*frame.outer_sizes, frame.packing.starts, *arguments[len(frame.sizes) :]]
        reads = [a.buffer if isinstance(a, Packing) else a for a in arguments if not isinstance(a, Size)]
        pairs = tuple(
            (reads.index(a), outputs.index(b)) for a, b in _overwritable(groups) if a in reads and not frame
        )
        read, written = (tuple(buffer.dtype for buffer in buffers) for buffers in (reads, outputs))
        return KernelCall(
            found, Launch(len(arguments) - len(reads), read, written, pairs), arguments, outputs
        )


def _wired(branches: Sequence[Scheduled]) -> tuple[list[Argument], list[Buffer], tuple[tuple[int, ...], ...]]:
    """A launch's inputs with the sizes first, its outputs, and which of all those each branch takes."""
    wanted = [_arguments(branch) for branch in branches]
    outputs = [buffer for branch in branches for buffer in branch.outputs]
    arguments = list(dict.fromkeys(a for each in wanted for a in each if a not in outputs))
    arguments.sort(key=lambda argument: not isinstance(argument, Size))
    number = {argument: n for n, argument in enumerate([*arguments, *outputs])}
    return arguments, outputs, tuple(tuple(number[argument] for argument in each) for each in wanted)


def _frame(packed: Packed | None, arguments: Sequence[Argument], outputs: Sequence[Buffer]) -> Frame | None:
    reads = (a.buffer if isinstance(a, Packing) else a for a in arguments if not isinstance(a, Size))
    return Frame.of(packed, [each for each in arguments if isinstance(each, Size)], [*reads, *outputs])


def _unchecked(term: Term) -> Term:
    return term.value if isinstance(term, Checked) else term


def _overwritable(groups: Sequence[TileGroup]) -> Iterator[tuple[Buffer, Buffer]]:
    """An input whose only reader is the iteration that stores to the same place in the output."""
    stages = [(stage.mdh, group) for group in groups for stage in group.stages]
    reads = Counter(load.buffer for mdh, _ in stages for load in mdh.loads)
    for mdh, group in stages:
        if form_of(mdh) in (Form.ELEMENTWISE, Form.BROADCAST):
            for load, store in itertools.product(mdh.loads, mdh.stores):
                old, new = load.buffer, store.buffer
                alike = old.dtype == new.dtype and old.size is new.size and load.offset is store.offset
                if alike and reads[old] == 1 and new in group.outputs:
                    yield old, new


def _arguments(branch: Scheduled) -> list[Argument]:
    packed: dict[Buffer, Packing] = {packing.buffer: packing for packing in branch.packings}
    return [*branch.sizes, *(packed.get(buffer, buffer) for buffer in branch.inputs), *branch.outputs]


def _joined(functions: Sequence[tirx.PrimFunc], wiring: Sequence[Sequence[int]]) -> tirx.PrimFunc:
    """One function that runs the others in turn; `wiring` numbers each one's parameters."""
    parameters: dict[int, Any] = {}
    bodies = []
    for function, numbers in zip(functions, wiring, strict=True):
        function = s_tir.renew_defs(function)
        shared: dict[Any, Any] = {}
        for number, own in zip(numbers, function.params, strict=True):
            if number not in parameters:
                shape = _with_variables(own.shape, shared) if tirx.is_buffer_var(own) else None
                parameters[number] = own if shape is None else declare(own.name, str(own.dtype), list(shape))
            shared[own] = parameters[number]
        bodies.append(_with_variables(function.body, shared))
    joined = tirx.PrimFunc([parameters[number] for number in sorted(parameters)], tirx.SeqStmt(bodies))
    return joined.with_attr("tirx.noalias", True)


def _with_variables(node: Any, replacements: dict[Any, Any]) -> Any:
    return tvm_ffi.structural_map(
        node, (tirx.Var, lambda variable: replacements.get(variable, variable)), order="pre"
    )
