"""All that a compiled model consists of, whether it was just built or read from a file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from apollo_tvm.runtime.library import Library
from apollo_tvm.runtime.machine import Machine, absent_features
from apollo_tvm.runtime.native import Module, Tensor, memory_of
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.released import stores_past_rows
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
    """For TVM's virtual machine, with the constants that are not among the `weights`.

    It is empty if the model is only a list of launches, which the `code` then has.
    """
    code: Code
    weights: tuple[Tensor, ...]
    """If there are any, `main` takes them as its first argument."""
    siblings: tuple[Program, ...] = ()
    """The same model for other CPUs, to be saved with it."""
    variants: tuple[Program, ...] = ()
    """The same model for narrower inputs. A call takes the first that it fits, or else this program."""
    when: Sequence[Sequence[Any]] = ()
    """What a variant needs: an input's number, an axis or None for its one element, and a value."""
    release: str = ""
    """That compiled it. The first two did not say."""
    description: bytes = b""
    """The library that `description.py` makes of it and its variants, if that has been built."""

    def start(self, device: Any, instrument: Instrument | None = None) -> Module:
        """A new virtual machine, which reports every call to `instrument`; or the list of launches."""
        if not self.bytecode:
            return self.modules()[0]
        return start(self.bytecode, self.modules(), device, instrument, self.stores_past_rows)

    def modules(self) -> tuple[Module, ...]:
        """Its machine code. That is not opened sooner, since a model may be compiled for another machine."""
        if "opened" not in vars(self):  # `cached_property` has a lock, which a fork may leave taken
            self.machine.require_host()
            vars(self).setdefault("opened", self.code.open())
        return tuple(vars(self)["opened"])

    @property
    def stores_past_rows(self) -> bool:
        return not self.release and stores_past_rows(
            self.machine.features, self.code.linked().code, self.plan
        )


class DistinctWeights:
    """Finds equal weights. Only those that agree in a sample of their bytes are compared in full."""

    def __init__(self) -> None:
        self._alike: dict[object, list[Tensor]] = {}

    def same_as(self, weight: Tensor) -> Tensor:
        """The first weight seen that equals this one."""
        content = np.frombuffer(memory_of(weight), np.uint8)
        sample = content[:: max(len(content) // 61, 1) | 1].tobytes(), content[:256].tobytes()
        alike = self._alike.setdefault((tuple(weight.shape), str(weight.dtype), sample), [])
        for other in alike:
            if other.data_ptr() == weight.data_ptr() or np.array_equal(
                np.frombuffer(memory_of(other), np.uint8), content
            ):
                return other
        alike.append(weight)
        return weight


def best_here(programs: Sequence[Program]) -> Program:
    """The one that uses most of this CPU, or else the one that asks least. The others are its siblings."""
    ranked = sorted(programs, key=lambda each: len(each.machine.features))
    able = [p for p in ranked if p.machine.is_this_system and not absent_features(p.machine.features)]
    best = able[-1] if able else min(ranked, key=lambda each: not each.machine.is_this_system)
    return replace(best, siblings=tuple(each for each in ranked if each is not best))
