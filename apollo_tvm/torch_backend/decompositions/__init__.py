"""How AOTAutograd rewrites the operators that have no converter.

A rule that returns `NotImplemented` leaves its operator in the graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._inductor import inductor_prims

from apollo_tvm.frontend.torch.checks import CHECKS
from apollo_tvm.frontend.torch.traced import operator_name
from apollo_tvm.torch_backend.decompositions.attention import ATTENTION
from apollo_tvm.torch_backend.decompositions.convolution import SEPARATE_GRADIENTS
from apollo_tvm.torch_backend.decompositions.dropout import DROPOUT
from apollo_tvm.torch_backend.decompositions.foreach import FOREACH
from apollo_tvm.torch_backend.decompositions.layouts import LAYOUTS
from apollo_tvm.torch_backend.decompositions.losses import LOSSES
from apollo_tvm.torch_backend.decompositions.norms import NORMS
from apollo_tvm.torch_backend.random import SEEDED

aten = torch.ops.aten
# These have a converter as well as a rule of torch's. They are listed, since the converters need TVM.
CONVERTED_WHOLE = frozenset(
    "_safe_softmax _unsafe_view _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec "
    "_upsample_nearest_exact3d.vec addcdiv addcmul avg_pool1d detach embedding_dense_backward index_add "
    "lerp.Scalar lerp.Tensor linear matmul max_pool1d max_pool2d max_pool3d pad scaled_dot_product_attention "
    "select_scatter silu squeeze.dim upsample_bicubic2d.vec upsample_linear1d.vec upsample_nearest1d.vec "
    "upsample_nearest3d.vec upsample_trilinear3d.vec _upsample_bicubic2d_aa.vec "
    "_upsample_bilinear2d_aa.vec adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d".split()
)
# These have converters, but the partitioner would not look through them for less to save.
_RECOMPUTED = (aten.detach.default, aten._log_softmax.default)
# Dynamo writes this for an in-place update whose factor is a tensor.
_FMA = {inductor_prims.fma: lambda a, b, c: a * b + c}


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    core = core_aten_decompositions().items()
    torchs = {op: rule for op, rule in core if operator_name(op) not in CONVERTED_WHOLE}
    torchs |= get_decompositions([*_RECOMPUTED, aten.new_empty_strided.default])
    return (
        torchs
        | _FMA
        | ATTENTION
        | DROPOUT
        | FOREACH
        | LAYOUTS
        | LOSSES
        | NORMS
        | CHECKS
        | SEEDED
        | SEPARATE_GRADIENTS
    )
