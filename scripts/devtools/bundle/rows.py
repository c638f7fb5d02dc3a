"""The rows that a bundle measures. Their inputs come from seeds, so none is shipped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from apollo_tvm.bench.workloads import (
    SUBGRAPHS,
    Workload,
    bert,
    byte_matmul,
    half_attention,
    half_matmul,
    matmul,
)

# Each moves at least 200 MB, four times an H100's L2 cache.
_LARGE_SIZES: dict[str, dict[str, Any]] = {
    "residual_layer_norm": {"rows": 32768},
    "masked_softmax": {"batch": 128},
    "log_softmax": {"rows": 1024},
    "bias_gelu": {"rows": 8192},
    "bias_add_grad": {"rows": 65536},
    "layer_norm_backward": {"rows": 32768},
    "interleaved_reduce": {"shape": (384, 64, 32, 64)},
    "bias_pool": {"shape": (64, 64, 112, 112)},
    "adam": {"sizes": (12288, 49152, 262144, 1048576) * 8},
    "mdh_mask": {"batch": 384},
}
LARGE = {f"{name}_large": partial(SUBGRAPHS[name], **sizes) for name, sizes in _LARGE_SIZES.items()}
TF32 = "tf32_matmul"
PRODUCTS: dict[str, Callable[[], Workload]] = {
    "half_matmul": half_matmul,
    "thin_half_matmul": partial(half_matmul, 16, 16384, 256),
    "half_attention": half_attention,
    TF32: partial(matmul, 4096, 4096, 4096),
    "byte_matmul": byte_matmul,
    "wide_half_attention": partial(half_attention, depth=128),
    "short_half_attention": partial(half_attention, 384, 128),
    "layer_half_matmul": partial(half_matmul, 4096, 768, 3072),
    "float_matmul": partial(matmul, 4096, 4096, 4096),
    "bert": bert,
}
# Ours and stock TVM are built for any size. Inductor and XLA are given the one that is run.
OPEN: dict[str, Callable[[], Workload]] = {
    "open_layer_norm": lambda: replace(SUBGRAPHS["residual_layer_norm"](), open_sizes=[4096]),
    "open_softmax": lambda: replace(SUBGRAPHS["masked_softmax"](), open_sizes=[8, 128]),
    "open_ragged_softmax": lambda: replace(SUBGRAPHS["masked_softmax"](length=127), open_sizes=[8, 127]),
    "open_half_matmul": lambda: replace(half_matmul(), open_sizes=[4096]),
}
ROWS: dict[str, Callable[[], Workload]] = {**PRODUCTS, **SUBGRAPHS, **LARGE, **OPEN}
ON_CORES = ("residual_layer_norm", "attention", "bert")
