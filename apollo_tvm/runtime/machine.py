"""What compiled code needs of a machine, checked before any of it runs."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from apollo_tvm.errors import ModelError

_CPUINFO = Path("/proc/cpuinfo")
# Where Linux's name for an extension differs from LLVM's by more than punctuation.
_LINUX_NAMES = {
    "sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "neon": "asimd", "fp-armv8": "fp", "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm", "dotprod": "asimddp", "lse": "atomics", "rdm": "asimdrdm",
}  # fmt: skip


@dataclass(frozen=True)
class Machine:
    system: str
    """Such as `x86_64 linux`."""
    cpu: str
    features: tuple[str, ...]
    """By LLVM's names."""
    gpu: str | None
    """The CUDA architecture."""

    @property
    def is_this_system(self) -> bool:
        return self.system == _this_system()

    def require_host(self) -> None:
        if not self.is_this_system:
            raise ModelError(
                f"this model was compiled for {self.system}, but this machine is {_this_system()}"
            )
        if missing := sorted(absent_features(self.features)):
            raise ModelError(
                f"this model was compiled for {self.cpu}, and needs instructions that this CPU lacks: "
                f"{', '.join(missing)}; compile it here, or for an older CPU"
            )


def unlisted_features(wanted: Iterable[str]) -> set[str]:
    listed = re.search(
        r"^(?:flags|Features)\s*:(.*)", _CPUINFO.read_text() if _CPUINFO.exists() else "", re.M
    )
    present = listed[1].replace("_", "").split() if listed else []
    return {name for name in wanted if cpuinfo_name(name) not in present}


def this_cpu() -> str:
    """Its model and its extensions, as text."""
    text = _CPUINFO.read_text() if _CPUINFO.exists() else ""
    lines = re.findall(r"^(?:flags|Features|model|cpu family|CPU part|cache size)\b.*", text, re.M)
    return "\n".join(sorted(set(lines))) or platform.platform() + platform.node()


def absent_features(wanted: Iterable[str]) -> set[str]:
    """Linux leaves some extensions out of its list, so what it does not confirm is put to LLVM."""
    if not (doubtful := unlisted_features(wanted)):
        return doubtful
    import tvm

    reported = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return {name for name in doubtful if not reported.get(name, True)}


def system_of(triple: str) -> str:
    """Without the vendor and the version, which do not matter to machine code."""
    kernel = re.search("linux|darwin|macos|windows", triple)
    name = kernel[0].replace("macos", "darwin") if kernel else triple
    return f"{triple.split('-')[0].replace('arm64', 'aarch64').replace('amd64', 'x86_64')} {name}"


def _this_system() -> str:
    return system_of(f"{platform.machine()}-{platform.system()}".lower())


def cpuinfo_name(feature: str) -> str:
    """Without underscores."""
    return _LINUX_NAMES.get(feature, feature).replace(".", "")
