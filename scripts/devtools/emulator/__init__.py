"""Run the CUDA that we emit on the CPU, and catch what a GPU would let pass in silence."""

from devtools.emulator.device import EmulationError, Launch, counting
from devtools.emulator.model import EmulatedModel, emulate
from devtools.emulator.toolchain import has_compiler

__all__ = ["EmulatedModel", "EmulationError", "Launch", "counting", "emulate", "has_compiler"]
