"""Make a failing case small: take any smaller one that still fails, until there is none."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace

import numpy as np
import onnx
from onnx import numpy_helper

from devtools.fuzz.case import Case
from devtools.fuzz.graphs import Feed, assemble
from devtools.fuzz.reference import evaluate


def shrink(case: Case, fails: Callable[[Case], bool], seconds: float) -> Case:
    deadline, tried, before = time.monotonic() + seconds, set(), None
    while case is not before:
        before = case
        for candidates in (
            _earlier_outputs,
            _later_inputs,
            _fewer_runs,
            _bypasses,
            _plainer_setups,
            _shorter_axes,
        ):
            last = None
            while case is not last:
                last = case
                for smaller in candidates(case):
                    if time.monotonic() > deadline:
                        return case
                    key = hash((smaller.model.SerializeToString(), smaller.setup, len(smaller.runs)))
                    if key not in tried and _is_valid(smaller) and fails(smaller):
                        case = smaller
                        break
                    tried.add(key)
    return case


def _is_valid(case: Case) -> bool:
    try:
        for run in case.runs:
            evaluate(case.model, run)
    except (ValueError, IndexError):
        return False
    return True


def _edited(
    case: Case,
    nodes: Sequence[onnx.NodeProto] | None = None,
    weights: Sequence[onnx.TensorProto] | None = None,
    runs: Sequence[Feed] | None = None,
    outputs: Sequence[str] | None = None,
) -> Case:
    graph = case.model.graph
    outputs = outputs or [each.name for each in graph.output]
    nodes = graph.node if nodes is None else nodes
    return Case(*assemble(nodes, weights or graph.initializer, runs or case.runs, outputs), case.setup)


def _earlier_outputs(case: Case) -> Iterator[Case]:
    outputs = [each.name for each in case.model.graph.output]
    for node in case.model.graph.node:
        yield from (_edited(case, outputs=[name]) for name in node.output if [name] != outputs)
    if len(outputs) > 2:
        yield from (_edited(case, outputs=[n for n in outputs if n != name]) for name in outputs)


def _later_inputs(case: Case) -> Iterator[Case]:
    """A node's results become inputs."""
    nodes, outputs = list(case.model.graph.node), {each.name for each in case.model.graph.output}
    tensors = [evaluate(case.model, run) for run in case.runs]
    for node in reversed(nodes):
        if outputs.isdisjoint(node.output):
            runs = [
                run | {name: known[name].array() for name in node.output}
                for run, known in zip(case.runs, tensors, strict=True)
            ]
            yield _edited(case, nodes=[each for each in nodes if each is not node], runs=runs)


def _fewer_runs(case: Case) -> Iterator[Case]:
    """With one run, every dimension is fixed."""
    if len(case.runs) > 1:
        yield from (_edited(case, runs=[run]) for run in case.runs)


def _bypasses(case: Case) -> Iterator[Case]:
    """A node's readers take one of its operands instead."""
    graph, tensors = case.model.graph, evaluate(case.model, case.runs[0])
    types = {name: (x.dtype, x.value.shape) for name, x in tensors.items()}
    for node in graph.node:
        result = node.output[0]
        for operand in node.input:
            if types[operand] == types[result] and any(result in each.input for each in graph.node):
                nodes = [onnx.NodeProto.FromString(each.SerializeToString()) for each in graph.node]
                for each in nodes:
                    each.input[:] = [operand if name == result else name for name in each.input]
                yield _edited(case, nodes=nodes)


def _plainer_setups(case: Case) -> Iterator[Case]:
    for field in fields(case.setup):
        if field.name != "back_end" and getattr(case.setup, field.name) != field.default:
            yield replace(case, setup=replace(case.setup, **{field.name: field.default}))  # type: ignore


def _shorter_axes(case: Case) -> Iterator[Case]:
    """All axes of one length are cut alike, since they probably have to match."""
    if len(case.runs) > 1:
        return
    weights = {each.name: numpy_helper.to_array(each) for each in case.model.graph.initializer}
    data = [*case.runs[0].values(), *(array for array in weights.values() if not _is_list(array))]
    for length in sorted({n for array in data for n in array.shape if n > 1}, reverse=True):
        for shorter in sorted({1, length // 2}):
            run = {name: _cut(array, length, shorter) for name, array in case.runs[0].items()}
            cut = {name: x if _is_list(x) else _cut(x, length, shorter) for name, x in weights.items()}
            yield _edited(
                case, weights=[numpy_helper.from_array(x, name) for name, x in cut.items()], runs=[run]
            )


def _is_list(array: np.ndarray) -> bool:
    """Whether it may hold axes, a shape or pads."""
    return array.dtype == np.int64 and array.ndim == 1


def _cut(array: np.ndarray, length: int, shorter: int) -> np.ndarray:
    return np.array(array[tuple(slice(shorter if n == length else None) for n in array.shape)])
