"""A digest of everything in an ExportedProgram that its import depends on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from apollo_tvm.frontend.torch.program import input_names, weights
from apollo_tvm.frontend.torch.symbols import conditions

_TORCHS_OWN = ("aten", "prims", "higher_order")


def fingerprint(program: Any) -> bytes | None:
    """None if the graph calls a custom operator, whose meaning can change under its name."""
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    if any(getattr(node.target, "namespace", "aten") not in _TORCHS_OWN for node in nodes):
        return None
    facts = [torch.__version__, torch.get_default_dtype(), input_names(program), program.call_spec.out_spec]
    facts += [
        program.graph_signature,
        conditions(program),
        *(fact for node in nodes for fact in _facts(node)),
    ]
    digest = hashlib.sha256(repr(facts).encode())
    for name, tensor in weights(program).items():
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.digest()


def _facts(node: Any) -> Iterator[Any]:
    yield node.op, node.name, node._pretty_print_target(node.target), node.args, node.kwargs
    for value in tree_leaves(node.meta.get("val")):
        yield (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value
