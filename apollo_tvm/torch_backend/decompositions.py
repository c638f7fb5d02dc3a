"""How AOTAutograd rewrites the operators that have no converter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from apollo_tvm.frontend.aten.graph import CONVERTERS, operator_name

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
    core = {op: rule for op, rule in core_aten_decompositions().items() if operator_name(op) not in CONVERTERS}
    return core | get_decompositions([aten.native_dropout, aten._native_batch_norm_legit_functional])
