"""The targets. No other package asks which one it has."""

from __future__ import annotations

import tvm

from apollo_tvm.errors import InputError
from apollo_tvm.options import Options
from apollo_tvm.targets.cpu.target import CpuTarget
from apollo_tvm.targets.cuda.target import CudaTarget
from apollo_tvm.targets.target import Target

KINDS: dict[str, type[Target]] = {"cpu": CpuTarget, "llvm": CpuTarget, "cuda": CudaTarget}


def target_of(given: str | tvm.target.Target, options: Options | None = None) -> Target:
    """A name means this machine. `llvm` does too, since LLVM's own default has no AVX."""
    if isinstance(given, str):
        if given not in KINDS:
            raise ValueError(f'unknown target {given!r}: use "cpu", "cuda" or a tvm.target.Target')
        given = KINDS[given].spec_of()
    return _kind_of(given).of(given, options or Options())


def target_in_build(given: str | tvm.target.Target | None, options: Options) -> Target:
    """For a pass in a user's own build. A name only says which kind the build must be for."""
    target, build = target_of(given or "cpu", options), tvm.target.Target.current(allow_none=True)
    if build is None:
        return target
    if given is not None and not isinstance(target, _kind_of(build)):
        raise ValueError(f"the pipeline was made for {target.spec.kind.name}, but the build is for {build}")
    return (
        target
        if isinstance(given, tvm.target.Target)
        else target_of(_kind_of(build).completed(build), options)
    )


def spec_of_flags(
    name: str, arch: str | None, cpu: str | None = None, atomics: bool = False
) -> tvm.target.Target:
    for flag, value, needed in (
        ("--atomics", atomics, "cuda"),
        ("--arch", arch, "cuda"),
        ("--cpu", cpu, "cpu"),
    ):
        if value not in (None, False) and name != needed:
            raise InputError(f"{flag} needs --target {needed}")
    try:
        return KINDS[name].spec_of(arch if cpu is None else cpu)
    except ValueError as error:
        raise InputError(str(error)) from error


def _kind_of(spec: tvm.target.Target) -> type[Target]:
    if spec.kind.name not in KINDS:
        raise ValueError(f"apollo-tvm compiles for llvm and cuda targets, not for {spec.kind.name}")
    return KINDS[spec.kind.name]
