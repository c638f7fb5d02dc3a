"""Where CUDA tests run: in the emulator, and on a GPU too if there is one."""

import re
from unittest import mock

import pytest

import apollo_tvm
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.runtime.cuda_driver import present_architecture
from apollo_tvm.targets.cuda.codegen.nvrtc import compile_at_best, is_installed
from devtools.emulator import emulate, has_compiler

needs_nvrtc = pytest.mark.skipif(not is_installed(), reason="the cuda extra is not installed")
needs_emulator = pytest.mark.skipif(not has_compiler(), reason="the emulator needs g++")
needs_gpu = pytest.mark.skipif(not present_architecture(), reason="this machine has no CUDA GPU")


def emulated(source, **options):
    """Planned without asking ptxas about spills, which would take most of a test's time."""
    with mock.patch("apollo_tvm.targets.cuda.codegen.nvrtc.is_installed", lambda: False):
        return emulate(source, **options)


def on_gpu(source, **options):
    return apollo_tvm.compile(source, **{"target": "cuda"} | options)


on_each_device = pytest.mark.parametrize(
    "device", [pytest.param(emulated, marks=needs_emulator), pytest.param(on_gpu, marks=needs_gpu)]
)


needs_hopper = pytest.mark.skipif(
    present_architecture() != "sm_90", reason="this machine has no H100 or H200"
)
on_each_hopper = pytest.mark.parametrize(
    "device", [pytest.param(emulated, marks=needs_emulator), pytest.param(on_gpu, marks=needs_hopper)]
)


on_each_back_end = pytest.mark.parametrize(
    "build", [apollo_tvm.compile, pytest.param(emulated, marks=needs_emulator)], ids=["cpu", "cuda"]
)


def sources_and_plan(source, target="cuda", **options):
    module = apollo_tvm.pipeline(target, **options)(to_relax(source)[0])
    built = module.attrs.get("external_mods", [])
    return [host.imports[0].inspect_source("cuda") for host in built], apollo_tvm.Plan.of(module)


def kernel_bodies(sources):
    """The text after the prelude."""
    return "".join(source[source.index('extern "C" __global__') :] for source in sources)


def resources(sources, arch="sm_90"):
    """One call of NVRTC for many kernels; a suffix keeps their names apart."""
    parts = [re.sub(r"(\w+_kernel\w*)\(", rf"\1_{n}(", source) for n, source in enumerate(sources)]
    return compile_at_best("\n".join(parts), arch).resources
