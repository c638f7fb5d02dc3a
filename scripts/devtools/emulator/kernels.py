"""Build a fused module's CUDA kernels so that their host code launches them in the emulator."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi

from apollo_tvm.build.kernels import BuildKernels, split_kernels
from apollo_tvm.targets.target import Target
from devtools.emulator.device import Device, Span


@dataclass(frozen=True)
class EmulatedKernels:
    built: tvm.IRModule
    hosts: dict[str, tvm.runtime.Module]
    sources: dict[str, str]
    device: Device

    def call(self, name: str, *arguments: Any) -> None:
        """A launch gets bare pointers, but this sees the tensors."""
        with self.device.call([_span(each) for each in arguments if isinstance(each, tvm_ffi.Tensor)]):
            self.hosts[name][name](*arguments)


def emulate_kernels(
    fused: tvm.IRModule, gpu: Target, edit: Callable[[str], str] | None = None
) -> EmulatedKernels:
    built = gpu.run([BuildKernels(gpu)], fused)
    names = [str(function.attrs["global_symbol"]) for function in split_kernels(fused)[1]]
    modules = list(built.attrs["external_mods"])
    hosts = dict(zip(names, modules[len(modules) - len(names) :], strict=True))
    sources = {name: str(host.imports[0].inspect_source("cuda")) for name, host in hosts.items()}
    if edit:
        sources = {name: edit(text) for name, text in sources.items()}
    device = Device(sources, gpu.tile_bytes)
    for host in hosts.values():
        host.clear_imports()
        host.import_module(device.module)
    return EmulatedKernels(built, hosts, sources, device)


def _span(tensor: tvm_ffi.Tensor) -> Span:
    return Span(tensor.data_ptr(), math.prod(tensor.shape) * tvm_ffi.dtype(str(tensor.dtype)).itemsize)
