"""Hand Python's arrays to the runtime, and say what is wrong with them. `Model` and `State` share this."""

from __future__ import annotations

import copy
import operator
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
from apollo_tvm.runtime.host import Refused
from apollo_tvm.runtime.native import CPU, function, numpy_type
from apollo_tvm.runtime.opened import Opened
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.signature import Input, Output
from apollo_tvm.runtime.virtual_machine import Instrument, refuse_for_memory

# Dense arrays of the right types need no conversion, and are told without a loop in Python.
_PLAIN, _FACTS = frozenset([np.ndarray]), operator.attrgetter("dtype", "flags.carray")
_LEFT_FOR_TVM = 1  # as `c/numpy.c` has it


class Runner:
    def __init__(self, program: Program, threads: int) -> None:
        self.plan = program.plan
        self._program, self._threads, self._signature = program, threads, program.signature
        self._cuda = CudaCaller(program) if program.machine.gpu else None
        self._types = types = tuple(numpy_type(each.dtype) for each in self._signature.inputs)
        self._type_names = [each.dtype for each in self._signature.inputs]
        self._usual = None if any(each.isbuiltin == 2 for each in types) else [(each, True) for each in types]
        self._index_bounds = lru_cache(1024)(program.requirements.index_bounds)
        self._instrument: Instrument | None = None
        self._opened: Opened | None = None

    @property
    def inputs(self) -> tuple[Input, ...]:
        """Each has a `name`, a `dtype` and a `shape`, in which an open dimension is its name."""
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self._signature.results or tuple(Output(name, None, None) for name in self.output_names)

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

    def _open(self) -> Opened:
        if self._cuda:
            return self._cuda.open()
        start = partial(Program.start, device=CPU, instrument=self._instrument)
        opened = self._opened = self._opened or Opened(self._program, self._threads, start)
        return opened

    def _start(self) -> None:
        """Load the code, so that a machine that cannot run it is told now."""
        opened = self._open()
        self._program.modules()
        function("apollo_tvm.start")(opened.address)

    def _run(self, opened: Opened, arrays: Sequence[Any], state: int = 0) -> Any:
        """Run on a CPU. The runtime checks the shapes, and only a call that fails is looked at again here."""
        try:
            if opened.takes_arrays:
                results = opened.call_with_arrays(opened.address, state, self._types, *arrays)
                if type(results) is not int:
                    return results
                if results == _LEFT_FOR_TVM:
                    return from_tvm(function("apollo_tvm.hand_over")(), False)
            elif _PLAIN.issuperset(map(type, arrays)) and list(map(_FACTS, arrays)) == self._usual:
                return from_tvm(opened.call(opened.address, state, *arrays), False)
            return from_tvm(self._run_converted(opened, arrays, state), any(map(is_torch, arrays)))
        except Refused as error:
            self._checked(arrays)
            raise InputError(str(error)) from None
        except IndexError as error:
            if BAD_INDEX not in str(error):  # from a function of the user's
                raise
            raise InputError(f"{error}{self._integer_ranges(self._with_good_indices(arrays))}") from None
        except InputError as error:  # from a check of sizes that the graph computed
            raise InputError(f"{error}{self._integer_ranges(self._checked(arrays))}") from None
        except RuntimeError as error:
            refuse_for_memory(error)
            raise

    def _run_converted(self, opened: Opened, given: Sequence[Any], state: int) -> Any:
        """Run on copies of the arrays that kernels cannot take as they are."""
        inputs = self._signature.inputs
        arrays = list(map(as_array, given, inputs))
        for each, array in zip(inputs, arrays, strict=True):
            if dtype_name(array) != each.dtype:
                raise Refused
            if is_torch(array) and not array.is_cpu:
                raise Refused(f"input {each.name!r}: expected a CPU tensor, got one on {array.device}")
        tensors = [to_tvm(x, each.may_be_updated) for each, x in zip(inputs, arrays, strict=True)]
        results = opened.call(opened.address, state, *tensors)
        for each, array, tensor in zip(inputs, arrays, tensors, strict=True):
            if each.may_be_updated:
                write_back(tensor, array, each.name)
        return results

    def _run_on_gpu(self, opened: Opened | None, arrays: Sequence[Any], state: int = 0) -> Any:
        """Its kernels can only trap on a bad index, so the inputs' are checked first."""
        assert self._cuda
        try:
            if self._program.requirements.indices:
                arrays = self._with_good_indices(arrays)
            results = None if state else self._cuda.call_directly(arrays, self._type_names)
            return self._cuda(self._checked(arrays), opened, state) if results is None else results
        except Refused as error:
            self._checked(arrays)
            raise InputError(str(error)) from None
        except RuntimeError as error:
            refuse_for_memory(error)
            raise

    def _watched(self, instrument: Instrument) -> Any:
        """A copy whose virtual machine reports every call to `instrument`."""
        twin = copy.copy(self)
        if self._cuda:
            twin._cuda = CudaCaller(self._program, instrument)
        else:
            twin._opened, twin._instrument = None, instrument
        return twin

    def _checked(self, arrays: Sequence[Any]) -> list[Any]:
        """The inputs as arrays, unless one has another type or shape than the signature says."""
        sizes: dict[str, tuple[int, str]] = {}
        arrays = list(map(as_array, arrays, self._signature.inputs))
        for expected, array in zip(self._signature.inputs, arrays, strict=True):
            expected.check_dtype(dtype_name(array))
            expected.check_shape(array.shape, sizes)
        return arrays

    def _with_good_indices(self, arrays: Sequence[Any]) -> list[Any]:
        """The inputs as arrays, unless one that a gather reads holds an index outside its axis."""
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
