"""Compile CUDA source with NVRTC, without fast-math, and read what ptxas reports."""

from __future__ import annotations

import ctypes
import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from apollo_tvm.errors import ModelError

# TVM's sources ask for these two, which would take longer to read than most kernels to compile.
_HEADERS = {
    "cuda/std/cstdint": """namespace cuda::std {
        typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
        typedef unsigned char uint8_t; typedef unsigned short uint16_t;
        typedef unsigned uint32_t; typedef unsigned long uint64_t; }""",
    "cuda/std/type_traits": """namespace cuda::std { struct is_same; struct is_same_v;
        struct is_integral; struct is_signed; struct is_unsigned; struct is_floating_point;
        struct enable_if; struct conditional; }""",
}
_REPORT = re.compile(
    r"Function properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
    r".*Used (\d+) registers"
)


@dataclass(frozen=True)
class Resources:
    """What one thread of a kernel needs."""

    registers: int
    stack_bytes: int
    spilled_bytes: int

    @property
    def spills(self) -> bool:
        """A few words, which come and go with the release of ptxas, are not worth half the occupancy."""
        return self.spilled_bytes > 32


@dataclass(frozen=True)
class Compiled:
    fatbin: bytes
    """Machine code for the architecture, and PTX for later ones."""
    resources: dict[str, Resources]


@dataclass(frozen=True)
class _Toolkit:
    nvrtc: ctypes.CDLL
    fatbin: ctypes.CDLL
    headers: str


@cache
def _toolkit() -> _Toolkit | None:
    try:
        finder = importlib.import_module("cuda.pathfinder")
        nvrtc, fatbin = (finder.load_nvidia_dynamic_lib(name).abs_path for name in ("nvrtc", "nvfatbin"))
    except (ImportError, RuntimeError):
        return None
    return _Toolkit(ctypes.CDLL(nvrtc), ctypes.CDLL(fatbin), finder.find_nvidia_header_directory("cudart"))


def is_installed() -> bool:
    return _toolkit() is not None


def version() -> str:
    if (toolkit := _toolkit()) is None:
        return ""
    major, minor = ctypes.c_int(), ctypes.c_int()
    toolkit.nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"NVRTC {major.value}.{minor.value}"


def compile_at_best(source: str, arch: str) -> Compiled:
    """If a kernel spills to fit more blocks on a multiprocessor, ptxas is told that one will do."""
    compiled = compile_source(source, arch)
    if not any(used.spills for used in compiled.resources.values()):
        return compiled
    return compile_source(re.sub(r"(__launch_bounds__\(\d+)[^)]*", r"\1, 1", source), arch)


@lru_cache(maxsize=512)
def compile_source(source: str, arch: str, flags: tuple[str, ...] = ()) -> Compiled:
    if (toolkit := _toolkit()) is None:
        raise ModelError("CUDA kernels are compiled with NVRTC, which is missing: install the `cuda` extra")
    nvrtc, program = toolkit.nvrtc, ctypes.c_void_p()
    headers = _texts(list(_HEADERS.values())), _texts(list(_HEADERS))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", len(_HEADERS), *headers)
    # From the driver's cache, ptxas would report nothing.
    usual = f"-arch={arch}", f"-I{toolkit.headers}", "-Xptxas=-v", "-w", "-default-device", "--no-cache"
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(usual + flags), _texts(usual + flags))
        log, cubin, ptx = (
            _read(getattr(nvrtc, f"nvrtcGet{part}Size"), getattr(nvrtc, f"nvrtcGet{part}"), program)
            for part in ("ProgramLog", "CUBIN", "PTX")
        )
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    report = log.rstrip(b"\0").decode(errors="replace")
    if failed:
        raise ModelError(f"NVRTC failed for {arch}: {report.strip()[:2000]}")
    return Compiled(
        _fatbin(toolkit.fatbin, arch, cubin, ptx),
        {
            name: Resources(int(used), int(stack), int(spill))
            for name, stack, spill, used in _REPORT.findall(report)
        },
    )


def _fatbin(library: ctypes.CDLL, arch: str, cubin: bytes, ptx: bytes) -> bytes:
    handle, number = ctypes.c_void_p(), arch.removeprefix("sm_").encode()
    library.nvFatbinCreate(ctypes.byref(handle), None, ctypes.c_size_t(0))
    try:
        if library.nvFatbinAddCubin(handle, cubin, ctypes.c_size_t(len(cubin)), number, None) or (
            library.nvFatbinAddPTX(handle, ptx, ctypes.c_size_t(len(ptx)), number, None, None)
        ):
            raise ModelError(f"nvFatbin cannot pack what {version()} compiled for {arch}")
        return _read(library.nvFatbinSize, library.nvFatbinGet, handle)
    finally:
        library.nvFatbinDestroy(ctypes.byref(handle))


def _texts(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*map(str.encode, texts))


def _read(measure: Callable[..., int], fill: Callable[..., int], handle: ctypes.c_void_p) -> bytes:
    measure(handle, ctypes.byref(size := ctypes.c_size_t()))
    fill(handle, content := ctypes.create_string_buffer(size.value))
    return content.raw
