"""The symbolic sizes of a graph, and their values in one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from tvm import tirx

from apollo_tvm.frontend.sizes.conditions import Requirement
from apollo_tvm.frontend.sizes.requirements import formula_of
from apollo_tvm.frontend.torch.symbols import Symbols
from apollo_tvm.frontend.torch.traced import SYMBOLIC, example, expression
from apollo_tvm.runtime.requirements import Formula
from apollo_tvm.torch_backend.steps import Sources, Symbolic, Values
from relay_passes.expr.index import Index, Size
from relay_passes.expr.term import find


class GraphSizes:
    def __init__(self, placeholders: Sequence[Any], arguments: Sequence[Any]) -> None:
        self._sources: dict[Any, tuple[int, int | None]] = {}
        for number, value in enumerate(map(example, placeholders)):
            dense = isinstance(value, torch.Tensor) and not value.is_nested
            for axis, size in enumerate(value.shape) if dense else [(None, value)]:
                if isinstance(size, torch.SymInt) and expression(size).is_Symbol:
                    self._sources.setdefault(expression(size), (number, axis))
        # Kernels take every size to be natural; a number that is no tensor's length may not be.
        self._sources = {symbol: at for symbol, at in self._sources.items() if symbol.is_nonnegative}
        self.variables = [tirx.Var(str(symbol), "int64") for symbol in self._sources]
        self._sizes = [Size(variable) for variable in self.variables]
        self.symbols = Symbols({s: size.index for s, size in zip(self._sources, self._sizes, strict=True)})
        self.sources = Sources(tuple(self._sources), tuple(self._sources.values()))
        self.typical = self.sources.values(arguments)

    def knows(self, value: Any) -> bool:
        """Whether a number, or every length of some tensors, follows from the symbols."""
        sizes = (size for leaf in tree_leaves(value) for size in getattr(leaf, "shape", [leaf]))
        return all(
            expression(n).free_symbols <= self._sources.keys() for n in sizes if isinstance(n, SYMBOLIC)
        )

    def number(self, size: Any, values: Values) -> Any:
        return self.sources.number(detached(size), values)

    def formula(self, length: Index) -> Formula:
        return formula_of(length, self._sizes)

    def slacks(self, conditions: Iterable[Requirement]) -> list[tuple[Formula, str]]:
        """Numbers that must not be negative, each with the condition that says so."""
        pairs = ((slack, str(each)) for each in conditions for slack in each.slacks)
        return [(self.formula(n), why) for n, why in pairs if set(self._sizes).issuperset(find([n], Size))]


def detached(size: Any) -> Any:
    """A number that outlives the trace."""
    return Symbolic(expression(size), size.node.pytype) if isinstance(size, SYMBOLIC) else size


def shape_of_node(node: Any) -> tuple[Any, ...]:
    return tuple(map(detached, example(node).shape))
