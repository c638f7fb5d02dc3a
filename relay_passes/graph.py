"""The graph of primitives: each binding of a legalized module, read once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tvm
from tvm import relax

from relay_passes.backend import Backend
from relay_passes.bindings import all_bindings, entry_functions
from relay_passes.expr.index import Index
from relay_passes.nodes import Loop, ScatterNode, WalkNode, node_of
from relay_passes.operations import Operation, Tensors, read_operation
from relay_passes.refusal import Refusal


class Graph:
    """Extraction, aggregation and planning all ask this, so they see the same operations and buffers."""

    def __init__(
        self, module: tvm.IRModule, backend: Backend | None = None, sizes: Mapping[Any, Index] | None = None
    ) -> None:
        """`sizes` says what some of the module's size variables stand for."""
        self.module, self.backend, self.tensors = module, backend or Backend(), Tensors()
        self.tensors.sizes |= sizes or {}
        self._operations: dict[relax.Var, Operation | Refusal] = {}
        self._sources: dict[relax.Var, list[relax.Var]] = {}

    def operation(self, binding: relax.Binding) -> Operation | Refusal:
        """The primitive that a binding computes, or why it cannot be fused."""
        if binding.var not in self._operations:
            found = read_operation(self.module, binding, self.tensors)
            dtypes = (b.dtype for b in (*found.inputs, found.result)) if isinstance(found, Operation) else ()
            lacking = next((dtype for dtype in dtypes if dtype not in self.backend.dtypes), None)
            self._operations[binding.var] = (
                Refusal("dtype", f"the back end has no {lacking}") if lacking else found
            )
        return self._operations[binding.var]

    def node(self, binding: relax.Binding) -> Operation | Loop | ScatterNode | WalkNode | Refusal:
        """What a binding is to the planner. With a refusal it is left to TVM."""
        return node_of(binding.value) or self.operation(binding)

    def is_fusible(self, binding: relax.Binding) -> bool:
        return isinstance(self.operation(binding), Operation)

    def sources(self, binding: relax.Binding) -> list[relax.Var]:
        """The variables that a binding reads."""
        if binding.var not in self._sources:
            self._sources[binding.var] = list(relax.analysis.free_vars(binding.value))
        return self._sources[binding.var]

    def needed_after(self, bindings: Sequence[relax.Binding]) -> list[relax.Var]:
        """The variables of these bindings that are returned, or read by any other binding."""
        inside = Counter(source for binding in bindings for source in self.sources(binding))
        return [each.var for each in bindings if self._reads[each.var] > inside[each.var]]

    @cached_property
    def _reads(self) -> Counter[relax.Var]:
        reads = Counter[relax.Var]()
        for _, function in entry_functions(self.module):
            scopes = [function.body]
            for binding in all_bindings(function.body):
                reads.update(self.sources(binding))
                if isinstance(branch := binding.value, relax.If):
                    scopes += branch.true_branch, branch.false_branch
            reads.update(variable for scope in scopes for variable in relax.analysis.free_vars(scope.body))
        return reads
