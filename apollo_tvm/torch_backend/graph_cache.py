"""Keep whole programs in the cache, under a digest of all that they were compiled from."""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from apollo_tvm.build.cache import open_cache
from apollo_tvm.build.keys import model_key
from apollo_tvm.frontend.digest import digest
from apollo_tvm.frontend.torch.symbols import expression
from apollo_tvm.options import Options
from apollo_tvm.torch_backend.devices import Device
from apollo_tvm.torch_backend.library import precisions
from apollo_tvm.torch_backend.sizes import SYMBOLIC, example
from apollo_tvm.torch_backend.steps import Program

_PLAIN = bool | int | float | complex | str | torch.dtype | torch.device | torch.layout | torch.memory_format
_OF_NUMBERS = ("_operator", "math", "builtins", "torch")


class _Unnamed(Exception):
    """The graph holds something that no text stands for."""


@dataclass(frozen=True)
class Kept:
    ours: Program
    in_torch: Program | None
    """For the sizes that break a condition of ours."""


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
    if value is not None and not isinstance(value, _PLAIN):
        raise _Unnamed
    return value


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return str(value) if isinstance(value, torch._ops.OpOverload) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return operator.attrgetter(name)(torch.ops)


class GraphCache:
    """For graphs on the CPU. Operators that PyTorch runs are kept by name, so they are never stale."""

    def __init__(self, options: Options) -> None:
        self._folder, self._options = open_cache(options.cache), options

    def get(self, graph: str) -> Kept | None:
        content = self._folder and self._folder.kernel(self._key(graph))
        with suppress(AttributeError):  # an operator that this process has not registered
            return _Unpickler(io.BytesIO(content)).load() if content else None  # type: ignore[no-any-return]
        return None

    def add(self, graph: str, kept: Kept) -> None:
        if self._folder:
            _Pickler(content := io.BytesIO()).dump(kept)
            self._folder.add_kernel(self._key(graph), content.getvalue())

    def _key(self, graph: str) -> str:
        options = self._options
        facts = graph, options.library, torch.__version__, torch.version.git_version, precisions()
        return model_key(repr(facts).encode(), Device(torch.device("cpu")).target(options), options)
