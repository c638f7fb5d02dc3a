"""What a model takes and returns, and the errors for inputs that do not fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from apollo_tvm.errors import InputError

Dimension = int | str
"""A length, or the name of one that is open."""


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[Dimension, ...] | None
    """None if not even the rank is known."""
    may_be_updated: bool = False
    """Whether a user's own function, which may write to it, is given its memory."""

    def made_up(self, shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
        """Floats are normal. Integers are ones, which serve as token ids and as masks."""
        try:
            values = generator.normal(size=shape) if "float" in self.dtype else np.ones(shape)
        except ValueError as error:
            raise InputError(f"cannot make up input {self.name!r}: {error}") from error
        return np.asarray(values, self.dtype)

    def fixed_shape(self) -> list[int]:
        shape = self.shape or ()
        if any(isinstance(length, str) for length in shape):
            example = [
                length if isinstance(length, int) else 128 if n else 1 for n, length in enumerate(shape)
            ]
            raise InputError(
                f"input {self.name!r} has the open shape {format_shape(shape)}: "
                f"give --inputs, or --shape {self.name}={format_shape(example)}"
            )
        return [int(length) for length in shape]

    def check_dtype(self, dtype: str) -> None:
        if dtype != self.dtype:
            raise InputError(f"input {self.name!r}: expected dtype {self.dtype}, got {dtype}")

    def check_shape(self, shape: Sequence[int], sizes: dict[str, tuple[int, str]]) -> None:
        """`sizes` collects each open dimension's length, and the input that set it."""
        if shape == self.shape:  # wording the problem costs more than a launch
            return
        expected = tuple(shape) if self.shape is None else self.shape
        problem = f"input {self.name!r}: expected shape {format_shape(expected)}, got {format_shape(shape)}"
        if len(shape) != len(expected) or any(length < 0 for length in shape):
            raise InputError(problem)
        for wanted, length in zip(expected, shape, strict=True):
            if isinstance(wanted, int) and wanted != length:
                raise InputError(problem)
            if isinstance(wanted, str) and sizes.setdefault(wanted, (length, self.name))[0] != length:
                raise InputError(f"{problem}; {wanted} is {sizes[wanted][0]} in {sizes[wanted][1]!r}")


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str | None
    shape: tuple[Dimension | None, ...] | None
    """An open length is a formula of the inputs' own. None stands for what only a call tells."""


@dataclass(frozen=True)
class Kept:
    """A tensor of the state. `main` takes these after the inputs, and returns them after the outputs."""

    name: str
    dtype: str
    shape: Sequence[int | None]
    """None where it is open."""
    follows: Sequence[Sequence[int]] = ()
    """An open axis, and the input and its axis that are as long. The others start empty."""
    axis: int | None = None
    """Where it grows in place. There it is as long as the state's capacity."""
    counter: int | None = None
    """The number of the state's tensor of the shape (length, 0) that says how much of that is in use."""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    state: tuple[Kept, ...] = ()
    results: tuple[Output, ...] = ()
    """More about the outputs, which files of the first two releases lack."""

    def ordered(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """One value for each input, in the model's order."""
        if not named and len(positional) == len(self.inputs):
            return positional
        if not positional and len(named) == len(self.inputs):
            try:
                return [named[each.name] for each in self.inputs]
            except KeyError:  # it is named below
                pass
        refuse_mappings(positional)
        values = self._by_name(positional, named)
        if missing := [each.name for each in self.inputs if each.name not in values]:
            raise InputError(f"missing input {', '.join(map(repr, missing))}; {self._takes()}")
        return [values[each.name] for each in self.inputs]

    def fixed(self, examples: Any, shapes: Mapping[str, Sequence[int]] | None) -> Signature:
        """With the open dimensions that examples or shapes determine filled in."""
        if hasattr(examples, "shape"):
            examples = [examples]
        named = isinstance(examples, Mapping)
        arrays = self._by_name(() if named else examples or (), examples if named else {})
        given = {name: tuple(np.shape(array)) for name, array in arrays.items()}
        given |= {name: tuple(map(int, shape)) for name, shape in self._by_name((), shapes or {}).items()}
        sizes: dict[str, tuple[int, str]] = {}
        for each in self.inputs:
            if each.name in given:
                each.check_shape(given[each.name], sizes)
            elif each.shape is None:
                raise InputError(f"the model gives no shape for input {each.name!r}: supply one")
        known: dict[Dimension, int] = {name: length for name, (length, _) in sizes.items()}
        filled = (given.get(each.name, each.shape or ()) for each in self.inputs)
        inputs = (
            replace(e, shape=tuple(known.get(d, d) for d in s))
            for e, s in zip(self.inputs, filled, strict=True)
        )
        return replace(self, inputs=tuple(inputs))

    def made_up(self) -> dict[str, np.ndarray]:
        """The same inputs every time. No dimension may be open."""
        generator = np.random.default_rng(0)
        return {each.name: each.made_up(each.fixed_shape(), generator) for each in self.inputs}

    def narrowed(self, lengths: Mapping[Dimension, int]) -> Signature:
        """With some open dimensions fixed."""
        inputs = (replace(e, shape=tuple(lengths.get(d, d) for d in e.shape or ())) for e in self.inputs)
        return replace(self, inputs=tuple(inputs)) if lengths else self

    def _by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = [each.name for each in self.inputs]
        if len(positional) > len(names):
            raise InputError(f"got {len(positional)} inputs; {self._takes()}")
        values = dict(zip(names, positional, strict=False))
        if unknown := named.keys() - set(names):
            raise InputError(f"unknown input {', '.join(sorted(map(repr, unknown)))}; {self._takes()}")
        if twice := named.keys() & values.keys():
            raise InputError(f"input {min(twice)!r} is given both by position and by name")
        return values | dict(named)

    def _takes(self) -> str:
        names = [repr(each.name) for each in self.inputs]
        return "the model takes " + (", ".join(names[:12] + ["…"] * (len(names) > 12)) or "none")


def format_shape(shape: Sequence[Dimension]) -> str:
    times = " x " if any(isinstance(length, str) for length in shape) else "x"
    return times.join(map(str, shape)) or "scalar"


def refuse_mappings(inputs: Sequence[Any]) -> None:
    if any(isinstance(each, Mapping) for each in inputs):
        raise InputError(
            "a model takes its inputs as keywords, not in a dictionary: call it as model(**inputs)"
        )
