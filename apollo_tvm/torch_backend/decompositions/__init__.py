"""How AOTAutograd rewrites the operators that have no converter.

A rule that returns `NotImplemented` leaves its operator in the graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._inductor import inductor_prims

from apollo_tvm.frontend.torch.graph import CONVERTERS, operator_name
from apollo_tvm.torch_backend.decompositions.attention import ATTENTION
from apollo_tvm.torch_backend.decompositions.dropout import DROPOUT
from apollo_tvm.torch_backend.decompositions.foreach import FOREACH
from apollo_tvm.torch_backend.decompositions.layouts import LAYOUTS
from apollo_tvm.torch_backend.decompositions.losses import LOSSES
from apollo_tvm.torch_backend.decompositions.norms import NORMS

aten = torch.ops.aten
# These have converters, but the partitioner would not look through them for less to save.
_RECOMPUTED = (aten.detach.default, aten._log_softmax.default)
# Dynamo writes this for an in-place update whose factor is a tensor.
_FMA = {inductor_prims.fma: lambda a, b, c: a * b + c}


def decompositions() -> dict[Any, Callable[..., Any]]:
    core = core_aten_decompositions().items()
    torchs = {op: rule for op, rule in core if operator_name(op) not in CONVERTERS}
    torchs |= get_decompositions([*_RECOMPUTED, aten.new_empty_strided.default])
    return torchs | _FMA | ATTENTION | DROPOUT | FOREACH | LAYOUTS | LOSSES | NORMS
