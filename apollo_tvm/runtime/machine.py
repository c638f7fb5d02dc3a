"""What compiled code needs of a machine, checked before any of it runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.host import THIS_SYSTEM, runtime


@dataclass(frozen=True)
class Machine:
    system: str
    """Such as `x86_64 linux`."""
    cpu: str
    features: tuple[str, ...]
    """By LLVM's names."""
    gpu: str | None
    """The CUDA architecture."""
    shared_bytes: int = 0
    """The most that a block of its kernels takes. The first two releases did not say."""

    @property
    def is_this_system(self) -> bool:
        return self.system == THIS_SYSTEM

    def require_host(self) -> None:
        if not self.is_this_system:
            raise ModelError(f"this model was compiled for {self.system}, but this machine is {THIS_SYSTEM}")
        if missing := sorted(absent_features(self.features)):
            raise ModelError(
                f"this model was compiled for {self.cpu}, and needs instructions that this CPU lacks: "
                f"{', '.join(missing)}; compile it here, or for an older CPU"
            )


def absent_features(wanted: Iterable[str]) -> set[str]:
    """Those of LLVM's extensions that this CPU lacks, that a virtual machine hides, or that are unknown."""
    return {name for name in wanted if runtime().apollo_has_extension(name.encode(), len(name)) < 1}
