"""A compiled model."""

from __future__ import annotations

import importlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from apollo_tvm.errors import InputError
from apollo_tvm.runtime.atomic import replacing
from apollo_tvm.runtime.model_file import read_archive, read_program, write_archive
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.runner import Runner
from apollo_tvm.runtime.state import State
from apollo_tvm.runtime.threads import thread_count


def load(path: str | os.PathLike[str], *, threads: int | None = None, mapped: bool | None = None) -> Model:
    """A model that `Model.save` wrote. The file holds machine code: load only what you would run.

    The model does not depend on the file afterwards. Unless `mapped` is false, processes that load the same
    file share one copy of its weights.
    """
    model = Model(read_program(Path(path), mapped is not False), thread_count(threads))
    model._start()
    return model


def _unpickled(archive: bytes, threads: int) -> Model:
    return Model(read_archive(io.BytesIO(archive), "a pickled model"), threads)


class Model(Runner):
    """Call it with arrays, by position or by name. Made by `apollo_tvm.compile` and `load`."""

    @property
    def plans(self) -> dict[str, Plan]:
        """Each plan by what a call must be to take it. The first that fits is taken; `plan` is the last."""

        def words(number: int, axis: int | None, value: int) -> str:
            name = self.input_names[number]
            return f"{name} is {bool(value)}" if axis is None else f"{name}.shape[{axis}] is {value}"

        narrow = {" and ".join(words(*w) for w in each.when): each.plan for each in self._program.variants}
        return narrow | {"any call": self.plan}

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """NumPy in, NumPy out; torch in, torch out. Several results come as a tuple."""
        if self._signature.state:
            raise InputError("this model keeps state: call what its new_state() returns")
        arrays = self._signature.ordered(inputs, named)
        return (
            self._run_on_gpu(None, arrays) if self._cuda else self._run(self._opened or self._open(), arrays)
        )

    def new_state(self, capacity: int = 4096, initial: Mapping[str, Any] | None = None) -> State:
        """One conversation with a model that was compiled with `state`. Call it as you would the model.

        What grows in place may reach `capacity` positions. It starts empty, and all else as zeros,
        unless `initial` has it under its input's name.
        """
        return State(self, capacity, initial or {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `apollo_tvm.load`. A file that is already there is replaced only by a whole."""
        try:
            with replacing(Path(path).resolve()) as file:
                write_archive(self._program, file)
        except OSError as error:  # it would name the temporary file
            raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error

    def export(
        self, folder: str | os.PathLike[str], *, runtime: str | os.PathLike[str] | None = None
    ) -> None:
        """Write a library, weights and a header for C. `runtime` has TVM's libraries for another machine."""
        importlib.import_module("apollo_tvm.export.folder").export(self._program, Path(folder), runtime)

    def __reduce__(self) -> tuple[Any, ...]:
        write_archive(self._program, archive := io.BytesIO())
        return _unpickled, (archive.getvalue(), self._threads)
