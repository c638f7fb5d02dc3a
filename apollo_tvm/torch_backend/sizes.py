"""The symbolic sizes of a graph, and their values in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from tvm import tirx

from apollo_tvm.frontend.torch.symbols import Symbols, expression
from relay_passes.expr.index import Index, Size, as_index
from relay_passes.expr.term import substitute

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Values = tuple[int, ...]
"""One for each symbol."""


def example(node: Any) -> Any:
    """What the node gave when it was traced: fake tensors and symbolic numbers."""
    return node.meta.get("val")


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
        self.typical = self.values(arguments)

    def values(self, arguments: Sequence[Any]) -> Values:
        return tuple(
            arguments[n] if axis is None else arguments[n].shape[axis] for n, axis in self._sources.values()
        )

    def knows(self, value: Any) -> bool:
        """Whether a number, or every length of some tensors, follows from the symbols."""
        sizes = (size for leaf in tree_leaves(value) for size in getattr(leaf, "shape", [leaf]))
        return all(
            expression(n).free_symbols <= self._sources.keys() for n in sizes if isinstance(n, SYMBOLIC)
        )

    def number(self, size: Any, values: Values) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        return size.node.pytype(expression(size).subs(dict(zip(self._sources, values, strict=True))))

    def lengths(self, values: Values) -> dict[Size, Index]:
        return dict(zip(self._sizes, map(as_index, values), strict=True))

    def length(self, index: Index, values: Values) -> int:
        if index.value is None:
            index = substitute([index], self.lengths(values))[0]
        assert index.value is not None
        return index.value
