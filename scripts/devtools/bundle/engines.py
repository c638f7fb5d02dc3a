"""Each engine of a bundle, as a call on inputs that are already on the device."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm_ffi
from torch.nn.attention import SDPBackend, sdpa_kernel

import apollo_tvm
from apollo_tvm.bench.arrays import jax_functions, torch_functions
from apollo_tvm.bench.workloads import Workload
from devtools.bundle.manifest import STOCK, Manifest
from devtools.bundle.rows import TF32
from devtools.bundle.stock import load_main


@dataclass(frozen=True)
class Prepared:
    call: Callable[[], Any]
    tensors: Callable[[Any], Sequence[torch.Tensor]] = list
    """What a call returned, as torch tensors."""
    wait: Callable[[Any], object] | None = None
    """For calls that torch cannot capture, such as those of an engine with streams of its own."""


def prepare(folder: Path, row: str, engine: str, workload: Workload) -> Prepared:
    manifest = Manifest.read(folder)
    if engine == "xla":
        return _xla(workload, manifest.device, row == TF32)
    if engine == STOCK:
        return _stock(
            load_main(folder / str(manifest.rows[row][engine].file), manifest.device),
            workload,
            manifest.device,
        )
    function, inputs = in_torch(workload, manifest.device, None)
    if engine in manifest.rows[row]:
        model = apollo_tvm.load(folder / str(manifest.rows[row][engine].file))
        # Indices are checked on the host, which a capture does not allow.
        wait = (
            (lambda _: torch.cuda.synchronize())
            if any(x.is_cuda and x.dtype is torch.int64 for x in inputs)
            else None
        )
        return Prepared(lambda: model(*inputs), lambda got: got if isinstance(got, tuple) else [got], wait)
    if row == TF32:
        torch.set_float32_matmul_precision("high")
    if workload.is_attention:
        return Prepared(partial(_attention, inputs, engine == "eager"))
    if engine == "inductor":
        torch.compiler.reset()  # rows share one entry function, and its recompiles are limited
        function = torch.compile(function, dynamic=False, fullgraph=True, options={"freezing": True})
    return Prepared(lambda: function(*inputs))


def in_torch(
    workload: Workload, device: str, dtype: torch.dtype | None
) -> tuple[Callable[..., Any], list[Any]]:
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")

    def placed(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device, None if array.dtype == np.int64 else dtype)

    function = workload.bound(replace(torch_functions(), constant=placed))
    return function, list(map(placed, workload.inputs.values()))


def _attention(inputs: Sequence[torch.Tensor], is_flash: bool) -> list[torch.Tensor]:
    """PyTorch's flash attention, or else the kernel that PyTorch prefers, such as cuDNN's."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if is_flash else nullcontext():
        return [torch.nn.functional.scaled_dot_product_attention(*inputs)]


def _stock(main: Callable[..., Any], workload: Workload, device: str) -> Prepared:
    # Copied even on the CPU, since stock kernels assume more alignment than NumPy's.
    placed = (torch.from_numpy(array).to(device, copy=True) for array in workload.inputs.values())
    inputs = list(map(tvm_ffi.from_dlpack, placed))

    def call() -> Any:
        with tvm_ffi.use_torch_stream() if device == "cuda" else nullcontext():
            return main(*inputs)

    def tensors(results: Any) -> list[torch.Tensor]:
        return list(map(torch.from_dlpack, results if isinstance(results, tvm_ffi.Array) else [results]))

    return Prepared(call, tensors)


def _xla(workload: Workload, device: str, tf32: bool) -> Prepared:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_PLATFORMS"] = device
    import jax

    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
    function = jax.jit(workload.bound(jax_functions()))
    inputs = jax.device_put(list(workload.inputs.values()))
    return Prepared(
        lambda: function(*inputs),
        lambda results: [torch.from_numpy(np.array(result)).to(device) for result in results],
        jax.block_until_ready,
    )
