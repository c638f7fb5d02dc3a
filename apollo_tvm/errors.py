"""The errors that a user's mistake raises."""


class ModelError(ValueError):
    """The model cannot be read or compiled."""


class InputError(ValueError):
    """The inputs, or the shapes given for them, do not fit the model."""
