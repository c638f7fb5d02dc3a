"""Read the nodes of a traced graph. Nothing in here needs TVM, so a process with a warm cache can use it."""

from __future__ import annotations

from typing import Any

import sympy
import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def operator_name(target: Any) -> str:
    """`add.Tensor` for `aten.add.Tensor`, and `relu` for `aten.relu.default`."""
    return str(target).removeprefix("aten.").removesuffix(".default")


def example(node: Any) -> Any:
    """What the node gave when it was traced: fake tensors and symbolic numbers."""
    return node.meta.get("val")


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)
