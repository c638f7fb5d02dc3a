"""All that a compiled model consists of, whether it was just built or read from a file."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from apollo_tvm.runtime.library import Library
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.runtime.native import Module, Tensor
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.requirements import Requirements
from apollo_tvm.runtime.signature import Signature
from apollo_tvm.runtime.virtual_machine import Instrument, start


class Code(Protocol):
    def linked(self) -> Library: ...

    def open(self) -> tuple[Module, ...]: ...


@dataclass(frozen=True)
class Program:
    signature: Signature
    requirements: Requirements
    plan: Plan
    machine: Machine
    bytecode: bytes
    """For TVM's virtual machine, with the constants that are not among the `weights`."""
    code: Code
    weights: tuple[Tensor, ...]
    """If there are any, `main` takes them as its first argument."""

    def start(self, device: Any, instrument: Instrument | None = None) -> Module:
        """A new virtual machine, which reports every call to `instrument`."""
        return start(self.bytecode, self.modules, device, instrument)

    @cached_property
    def modules(self) -> tuple[Module, ...]:
        """Not opened sooner, since a model may be compiled and saved for another machine."""
        self.machine.require_host()
        return self.code.open()
