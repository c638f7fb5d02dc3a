"""Each engine of a bundle, as a call on inputs that are already on the device."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm_ffi

from apollo_tvm.bench.arrays import jax_functions, torch_functions
from apollo_tvm.bench.workloads import Workload
from devtools.bundle.manifest import Manifest
from devtools.bundle.modules import load_main
from devtools.bundle.rows import TF32


@dataclass(frozen=True)
class Prepared:
    call: Callable[[], Any]
    tensors: Callable[[Any], Sequence[torch.Tensor]] = list
    """What a call returned, as torch tensors."""
    wait: Callable[[Any], object] | None = None
    """For an engine with streams of its own, which torch can neither capture nor put events in."""


def prepare(folder: Path, row: str, engine: str, workload: Workload) -> Prepared:
    manifest = Manifest.read(folder)
    if engine == "xla":
        return _xla(workload, manifest.device, row == TF32)
    if engine in manifest.rows[row]:
        return _tvm(load_main(folder, row, engine, _arch(manifest)), workload, manifest.device)
    function, inputs = in_torch(workload, manifest.device, None)
    if row == TF32:
        torch.set_float32_matmul_precision("high")
    if workload.is_attention:
        return Prepared(lambda: [torch.nn.functional.scaled_dot_product_attention(*inputs)])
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
        return torch.from_numpy(array).to(device, dtype)

    function = workload.bound(replace(torch_functions(), constant=placed))
    return function, list(map(placed, workload.inputs.values()))


def _arch(manifest: Manifest) -> str | None:
    """The bundle's, unless this GPU is of another."""
    if manifest.arch is None:
        return None
    present = "sm_{}{}".format(*torch.cuda.get_device_capability())
    return manifest.arch if manifest.arch.rstrip("af") == present else present


def _tvm(main: Callable[..., Any], workload: Workload, device: str) -> Prepared:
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
