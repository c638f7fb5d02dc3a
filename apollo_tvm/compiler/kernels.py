"""Turn planned tile loops into PrimFuncs, once for each distinct structure."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.compiler.stitching import (
    BRANCHES,
    marked_for_stitching,
    stitched_in_memory,
    stitched_in_parallel,
)
from apollo_tvm.mdh.anonymous import anonymous
from apollo_tvm.mdh.canonical import Form, form_of
from apollo_tvm.runtime.plan import Launch
from apollo_tvm.schedule.function import Scheduled
from apollo_tvm.schedule.layout import TileGroup
from apollo_tvm.schedule.packing import Packing
from apollo_tvm.targets.target import KERNEL, Target
from relay_passes.expr.index import Size
from relay_passes.expr.scalar import Buffer, Checked
from relay_passes.expr.term import Term, substitute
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
        self._target, self._staged, self._timed = target, staged, timed
        self._unstitched: dict[tirx.PrimFunc, tirx.PrimFunc] = {}
        self._lowered: dict[TileGroup, Scheduled | Refusal] = {}
        self._names: dict[Any, str | Refusal] = {}

    def lower(self, group: TileGroup) -> Scheduled | Refusal:
        """Layers I and II. The result's buffers are those of `group`."""
        structure, own = anonymous([stage.mdh for stage in group.stages], group.outputs)
        stages = tuple(
            replace(stage, mdh=mdh.rewritten(_unchecked) if self._timed else mdh)
            for stage, mdh in zip(group.stages, structure.stages, strict=True)
        )
        key = TileGroup(stages, structure.outputs, group.parameters)
        if key not in self._lowered:
            self._lowered[key] = self._stitched(key)
        lowered = self._lowered[key]
        if isinstance(lowered, Refusal):
            return lowered
        packings = [replace(p, value=substitute([p.value], own)[0]) for p in lowered.packings]
        inputs = [own.get(buffer, buffer) for buffer in lowered.inputs]
        return replace(lowered, inputs=inputs, outputs=group.outputs, packings=packings)

    def _stitched(self, group: TileGroup) -> Scheduled | Refusal:
        scheduled = self._target.schedule(group)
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

    def call(self, groups: Sequence[TileGroup], branches: Sequence[Scheduled]) -> KernelCall | Refusal:
        """Layer III, if there are several branches."""
        wanted = [_arguments(branch) for branch in branches]
        outputs = [buffer for branch in branches for buffer in branch.outputs]
        arguments = list(dict.fromkeys(a for each in wanted for a in each if a not in outputs))
        arguments.sort(key=lambda argument: not isinstance(argument, Size))
        number = {argument: n for n, argument in enumerate([*arguments, *outputs])}
        wiring = tuple(tuple(number[argument] for argument in each) for each in wanted)
        key = (tuple(branch.function for branch in branches), wiring)
        if key not in self._names:
            function, refusal = branches[0].function, None
            if len(branches) > 1:
                function, refusal = stitched_in_parallel(_joined(*key), self._target)
            if self._staged:
                parts = [self._unstitched.get(branch.function, branch.function) for branch in branches]
                function = (
                    _joined(parts, wiring).with_attr(BRANCHES, len(parts)) if len(parts) > 1 else parts[0]
                )
            forms = dict.fromkeys(
                form_of(stage.mdh).name.lower() for group in groups for stage in group.stages
            )
            name = "_".join([*list(forms)[:2], str(len(self.functions))])
            self._names[key] = refusal or name
            if not refusal:
                self.functions[name] = function.with_attr({"global_symbol": name, KERNEL: True})
        if isinstance(found := self._names[key], Refusal):
            return found
        reads = [a.buffer if isinstance(a, Packing) else a for a in arguments if not isinstance(a, Size)]
        pairs = tuple((reads.index(a), outputs.index(b)) for a, b in _overwritable(groups) if a in reads)
        read, written = (tuple(buffer.dtype for buffer in buffers) for buffers in (reads, outputs))
        return KernelCall(
            found, Launch(len(arguments) - len(reads), read, written, pairs), arguments, outputs
        )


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
