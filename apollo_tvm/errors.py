"""The errors that a user's mistake raises."""

import tvm_ffi

FIX_SHAPES = "fixing the open dimensions, with shapes= or --shape, may help"
BAD_INDEX = "a gather index lies outside its axis"

# TVM would turn these into RuntimeErrors when they leave one of our passes.
for passing_through in (KeyboardInterrupt, SystemExit):
    tvm_ffi.register_error(passing_through)


@tvm_ffi.register_error  # so that it keeps its class on the way out of a TVM pass
class ModelError(ValueError):
    """The model cannot be read or compiled."""


@tvm_ffi.register_error  # and out of the virtual machine
class InputError(ValueError):
    """The inputs, or the shapes given for them, do not fit the model."""


class NoGpuError(RuntimeError):
    """A CUDA model is to run on a machine without a CUDA GPU."""


class MeasuringError(RuntimeError):
    """The tuner cannot measure a kernel, not even as it is by default."""
