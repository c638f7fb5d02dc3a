"""Check the inputs of one compiled program, and run it. `Model` and `State` both call this."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from apollo_tvm.errors import BAD_INDEX, InputError
from apollo_tvm.runtime.arrays import (
    as_array,
    dtype_name,
    from_tvm,
    is_torch,
    to_tvm,
    value_range,
    write_back,
)
from apollo_tvm.runtime.cuda import CudaCaller
from apollo_tvm.runtime.forking import calls, gate
from apollo_tvm.runtime.native import CPU, ffi, numpy_type
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.virtual_machine import RELEASE, Instrument, free_unused_memory

# Plain arrays of exactly the compiled shapes need no conversion, and are told without a loop in Python.
_PLAIN, _FACTS = frozenset([np.ndarray]), operator.attrgetter("shape", "dtype", "flags.carray")


class _PoolUser:
    def __init__(self) -> None:
        weakref.finalize(self, free_unused_memory).atexit = False


class Runner:
    def __init__(self, program: Program, threads: int) -> None:
        self.plan = program.plan
        self._program, self._threads = program, threads
        self._signature = signature = program.signature
        self._cuda = CudaCaller(program) if program.machine.gpu else None
        types = [(each.shape, numpy_type(each.dtype)) for each in signature.inputs]
        special = any(dtype.isbuiltin == 2 or 0 in (shape or ()) for shape, dtype in types)
        self._usual = None if special else [(*each, True) for each in types]
        # A program uses few shapes, and each is checked once.
        self._check_sizes = lru_cache(1024)(partial(program.requirements.check, self.input_names))
        self._index_bounds = lru_cache(1024)(program.requirements.index_bounds)
        self._idle: list[tuple[Any, Any]] = []
        self._instrument: Instrument | None = None
        self._variants = [Runner(each, threads) for each in program.variants]
        self._owner = _PoolUser()  # last, so that it goes after all that holds memory

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self._signature.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._signature.outputs

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _open(self) -> object:
        if self._cuda:
            return self._cuda.open()
        self._idle.append(self._start())
        return self._program.loaded

    def _run_on_cpu(self, arrays: Sequence[Any]) -> Any:
        usual = _PLAIN.issuperset(map(type, arrays)) and list(map(_FACTS, arrays)) == self._usual
        as_torch = not usual and any(map(is_torch, arrays))
        return from_tvm(
            self._run(arrays, arrays) if usual else self._run_checked(self._checked(arrays)), as_torch
        )

    def _run_checked(self, arrays: Sequence[Any], kept: Sequence[Any] = ()) -> Any:
        """Run on the arrays, or on copies of those that kernels cannot take as they are."""
        for each, array in zip(self._signature.inputs, arrays, strict=True):
            if is_torch(array) and not array.is_cpu:
                raise InputError(f"input {each.name!r}: expected a CPU tensor, got one on {array.device}")
        tensors = [
            to_tvm(x, each.may_be_updated) for each, x in zip(self._signature.inputs, arrays, strict=True)
        ]
        results = self._run([*tensors, *kept], arrays)
        for each, array, tensor in zip(self._signature.inputs, arrays, tensors, strict=True):
            if each.may_be_updated:
                write_back(tensor, array, each.name)
        return results

    def _run(self, tensors: Sequence[Any], arrays: Sequence[Any]) -> Any:
        """`tensors` are checked. `arrays` are the inputs as they were given, for messages."""
        with gate:
            calls.append(None)
        functions = None
        try:
            self._program.loaded.use_threads(self._threads)
            functions = self._take_machine()
            return functions[0](*tensors)
        except IndexError as error:
            if BAD_INDEX not in str(error):  # from a function of the user's
                raise
            arrays = self._with_good_indices(arrays)
            raise InputError(f"{error}{self._integer_ranges(arrays)}") from None
        except InputError as error:  # from a check of sizes that the graph computed
            raise InputError(f"{error}{self._integer_ranges(self._checked(arrays))}") from None
        finally:
            if functions:
                functions[1]()
                self._idle.append(functions)
            calls.pop()

    def _take_machine(self) -> tuple[Any, Any]:
        """A virtual machine serves one call at a time, so there are as many as calls have ever overlapped."""
        try:
            return self._idle.pop()
        except IndexError:
            return self._start()

    def _start(self) -> tuple[Any, Any]:
        machine = self._program.start(CPU, self._instrument)
        main, weights = machine["main"], self._program.weights
        return partial(main, ffi.Array(weights)) if weights else main, machine[RELEASE]

    def _watched(self, instrument: Instrument) -> Any:
        """A copy whose virtual machine reports every call to `instrument`."""
        twin = copy.copy(self)
        if self._cuda:
            twin._cuda = CudaCaller(self._program, instrument)
        else:
            twin._idle, twin._instrument = [], instrument
        return twin

    def _checked(self, arrays: Sequence[Any], with_sizes: bool = True) -> list[Any]:
        sizes: dict[str, tuple[int, str]] = {}
        arrays = list(map(as_array, arrays, self._signature.inputs))
        for expected, array in zip(self._signature.inputs, arrays, strict=True):
            expected.check_dtype(dtype_name(array))
            expected.check_shape(array.shape, sizes)
        if sizes and with_sizes:
            self._check_sizes(tuple(tuple(array.shape) for array in arrays))
        return arrays

    def _with_good_indices(self, arrays: Sequence[Any]) -> list[Any]:
        """On a GPU this comes before the kernels. A CPU's kernels check, and this then names the input."""
        arrays = self._checked(arrays)
        for number, low, high in self._index_bounds(tuple(tuple(array.shape) for array in arrays)):
            for value in value_range(arrays[number]):
                if not low <= value <= high:
                    raise InputError(
                        f"{BAD_INDEX}: input {self.input_names[number]!r} "
                        f"holds {value}, and only {low} to {high} are valid"
                    ) from None
        return arrays

    def _integer_ranges(self, arrays: Sequence[Any]) -> str:
        inputs = zip(self._signature.inputs, arrays, strict=True)
        integers = [(each.name, np.asarray(array)) for each, array in inputs if "int" in each.dtype]
        return "".join(f"; input {name!r} holds {a.min()} to {a.max()}" for name, a in integers if a.size)
