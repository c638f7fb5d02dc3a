"""The errors that a user's mistake raises."""

FIX_SHAPES = "fixing the open dimensions, with shapes= or --shape, may help"
BAD_INDEX = "a gather index lies outside its axis"


class ModelError(ValueError):
    """The model cannot be read or compiled."""


class InputError(ValueError):
    """The inputs, or the shapes given for them, do not fit the model."""


class NoGpuError(RuntimeError):
    """A CUDA model is to run on a machine without a CUDA GPU."""


class MeasuringError(RuntimeError):
    """The tuner cannot measure a kernel, not even as it is by default."""
