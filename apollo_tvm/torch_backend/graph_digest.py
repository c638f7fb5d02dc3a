"""What a graph is known by in the cache."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from apollo_tvm.frontend.digest import digest
from apollo_tvm.frontend.torch.traced import SYMBOLIC, example, expression

_PLAIN = bool | int | float | complex | str | torch.dtype | torch.device | torch.layout | torch.memory_format
_OF_NUMBERS = ("_operator", "math", "builtins", "torch")


class _Unnamed(Exception):
    """The graph holds something that no text stands for."""


def graph_digest(module: Any, visible: int | None) -> str | None:
    """Of the operators, their arguments and constants, and each value's type, sizes and strides."""
    with suppress(_Unnamed):
        return digest(
            [repr(visible), *(part for node in module.graph.nodes for part in _parts(module, node))]
        )
    return None


def _parts(module: Any, node: Any) -> Iterator[str | bytes]:
    if node.op == "get_attr":
        constant = operator.attrgetter(node.target)(module)
        if type(constant) is not torch.Tensor or not constant.is_cpu or constant.layout is not torch.strided:
            raise _Unnamed
        with torch.utils._python_dispatch._disable_current_modes():
            plain = constant.detach().resolve_conj().resolve_neg().flatten().clone()
            yield plain.view(torch.uint8).numpy().tobytes()
    elif node.op == "call_function" and not isinstance(node.target, torch._ops.OpOverload):
        if isinstance(node.target, torch._ops.OperatorBase) or node.target.__module__ not in _OF_NUMBERS:
            raise _Unnamed
        yield f"{node.target.__module__}.{node.target.__name__}"
    else:
        yield f"{node.op} {node.target}"
    values = tree_leaves(example(node))
    yield repr((node.name, map_aggregate((node.args, node.kwargs), _named), list(map(_named, values))))


def _named(value: Any) -> Any:
    if isinstance(value, torch.fx.Node):
        return "node", value.name
    if isinstance(value, SYMBOLIC):
        symbols = sorted(
            (str(each), each.is_nonnegative, each.is_positive) for each in expression(value).free_symbols
        )
        return type(value).__name__, str(expression(value)), symbols
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        sizes = [_named(each) for each in (*value.shape, *value.stride(), value.storage_offset())]
        return value.dtype, value.device, value.is_neg(), value.is_conj(), sizes
    if isinstance(value, float):  # its text would be 0 for a subnormal, in a thread that flushes those
        return "float", struct.pack("d", value)
    if value is not None and not isinstance(value, _PLAIN):
        raise _Unnamed
    return value
