"""What `tune` and `explain` work on: a model as `compile` takes it, or a module as `pipeline` does."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from apollo_tvm.build.cache import open_cache
from apollo_tvm.build.kernel_objects import ObjectFiles
from apollo_tvm.build.program import build_program, building_passes, executable_of, model_to_watch
from apollo_tvm.compiler.parameters import is_bundled, lifted_in
from apollo_tvm.compiler.passes import with_sizes_checked
from apollo_tvm.compiler.variants import Variant, variants_of
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.frontend.limits import check_nodes, count_nodes
from apollo_tvm.frontend.relax.arguments import CannotMakeUp, arguments_for
from apollo_tvm.frontend.sizes.requirements import requirements_of
from apollo_tvm.frontend.sources import Examples, Shapes, Source, open_source
from apollo_tvm.options import Options
from apollo_tvm.plan.sizes import typical_sizes
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.threads import use_threads
from apollo_tvm.runtime.virtual_machine import Instrument
from apollo_tvm.targets.target import Target
from relay_passes.bindings import entry_functions, known_shape
from relay_passes.expr.parse import Parser

Calls = dict[str, Callable[[], Any]]
"""For each function that can be run, a call on the same inputs every time."""


class Subject(ABC):
    name: str
    module: tvm.IRModule
    """Ready for the fusion passes."""
    is_made_up: bool
    """Whether the user gave no inputs."""
    variants: Iterable[Variant] = ()
    """The other graphs of a model with state, such as that of a single step."""

    def __init__(self) -> None:
        self.not_run: dict[str, str] = {}
        """Why `start` left a function out."""

    def start(self, fused: tvm.IRModule, target: Target, instrument: Instrument | None = None) -> Calls:
        """Each call is tried once, so that unfit inputs are told before any long work."""
        calls = self._calls(fused, target, instrument)
        try:
            for call in calls.values():
                call()
        except (InputError, IndexError) as error:
            advice = "; the inputs are made up, so give real ones with --inputs or example_inputs"
            raise InputError(f"{error}{advice * self.is_made_up}") from None
        return calls

    @abstractmethod
    def _calls(self, fused: tvm.IRModule, target: Target, instrument: Instrument | None) -> Calls: ...


def open_subject(
    source: Source, examples: Examples, shapes: Shapes, options: Options, keep_open: bool = False
) -> Subject:
    """With `keep_open`, the examples and shapes serve only to run a model."""
    if isinstance(source, tvm.IRModule) and not (options.state or _is_one_model(source, examples, shapes)):
        return Functions(source, examples, shapes)
    return _OneModel(source, examples, shapes, options, keep_open)


def _is_one_model(module: tvm.IRModule, examples: Examples, shapes: Shapes) -> bool:
    functions = public_functions(module)
    if "main" not in functions or any(known_shape(each) is None for each in functions["main"].params):
        return False
    if lifted_in(module):
        return False
    if isinstance(examples, Mapping) and examples and examples.keys() <= functions.keys():
        return False
    return len(functions) == 1 or examples is not None or shapes is not None


def public_functions(module: tvm.IRModule) -> dict[str, relax.Function]:
    named = {str(name.name_hint): function for name, function in entry_functions(module)}
    return {name: f for name, f in sorted(named.items()) if "global_symbol" in f.attrs or name == "main"}


class _OneModel(Subject):
    def __init__(
        self, source: Source, examples: Examples, shapes: Shapes, options: Options, keep_open: bool
    ) -> None:
        super().__init__()
        self.name = Path(source).name if isinstance(source, str | os.PathLike) else type(source).__name__
        self.variants = variants = variants_of(
            open_source(source, *((None, None) if keep_open else (examples, shapes))),
            options.state,
            options.state_dtype,
        )
        widest, self._cache = next(variants), open_cache(options.cache)
        self.module, self._signature = widest.module, widest.signature
        self._examples, self.is_made_up, self._shapes = examples, examples is None, shapes or {}
        if keep_open and (unknown := self._shapes.keys() - {each.name for each in self._signature.inputs}):
            raise InputError(f"shapes names {min(unknown)!r}, which is no input")

    def _calls(self, fused: tvm.IRModule, target: Target, instrument: Instrument | None) -> Calls:
        parts = fused, self._signature, requirements_of(self.module), target
        if instrument is None:
            with ObjectFiles(target, self._cache) as objects:
                model = Model(build_program(*parts, objects), target.threads)
        else:
            model = model_to_watch(*parts)._watched(instrument)
        if self._signature.state:
            return {"main": lambda: model.new_state()(*self._arrays)}
        return {"main": partial(model, *self._arrays)}

    @cached_property
    def _arrays(self) -> list[Any]:
        """What is missing is made up, at the sizes that the kernels are planned for."""
        given, names = self._examples, [each.name for each in self._signature.inputs]
        if not isinstance(given, Mapping):
            listed = [given] if hasattr(given, "shape") else list(given or ())
            listed = listed if len(listed) <= len(names) else [x for x in listed if hasattr(x, "shape")]
            given = dict(zip(names, listed, strict=False))
        length, generator = Parser(typical_sizes(self.module), {}).index, np.random.default_rng(0)
        return [
            given[each.name]
            if each.name in given
            else each.made_up(
                self._shapes.get(each.name) or [length(n).hint for n in known_shape(parameter) or []],
                generator,
            )
            for each, parameter in zip(self._signature.inputs, self.module["main"].params, strict=False)
        ]


class Functions(Subject):
    """Planned as `pipeline` plans it. Examples and shapes serve only to run it."""

    def __init__(self, source: tvm.IRModule, examples: Examples, shapes: Shapes) -> None:
        super().__init__()
        self._functions, self._shapes = public_functions(source), shapes or {}
        if not self._functions:
            raise ModelError("the module has no public Relax function")
        if examples is not None and not isinstance(examples, Mapping) and len(self._functions) == 1:
            examples = dict.fromkeys(self._functions, examples)
        if (
            not isinstance(given := {} if examples is None else examples, Mapping)
            or given.keys() - self._functions
        ):
            raise InputError(f"example_inputs must map functions to their inputs; there are {self._names}")
        parameters = {each.name for function in self._functions.values() for each in function.params}
        if unknown := self._shapes.keys() - parameters:
            raise InputError(f"shapes names {min(unknown)!r}, which is no parameter of {self._names}")
        check_nodes(count_nodes(source, self._functions))
        self.name, self.module = self._names, with_sizes_checked(source)
        self._examples, self.is_made_up = given, not any(map(len, given.values()))
        self._arguments: dict[str, list[Any]] = {}

    def calls_on(self, machine: relax.VirtualMachine, device: tvm.runtime.Device) -> Calls:
        typical = typical_sizes(self.module)
        for name, function in self._functions.items():
            try:
                if name not in self._arguments:
                    given = self._examples.get(name, ())
                    self._arguments[name] = arguments_for(
                        name, function, given, self._shapes, typical, device
                    )
            except CannotMakeUp as error:
                self.not_run[name] = str(error)

        def call(function: Any, arguments: list[Any]) -> Any:
            result = function(*arguments)
            device.sync()
            return result

        arguments = dict(self._arguments)
        for lifted in lifted_in(self.module):
            # Each build wants the weights in its own way, so they go through its own transform.
            given = arguments.pop(lifted.transform, None)
            weights = given and machine[lifted.transform](*given)
            for name in arguments.keys() & lifted.users:
                function, own = self._functions[name], arguments.pop(name)
                inputs = own[: int(function.attrs["num_input"])]
                if weights:
                    arguments[name] = [*inputs, *([weights] if is_bundled(function) else weights)]
                else:
                    self.not_run[name] = f"{name} needs the results of {lifted.transform}"
        return {name: partial(call, machine[name], each) for name, each in sorted(arguments.items())}

    def _calls(self, fused: tvm.IRModule, target: Target, instrument: Instrument | None) -> Calls:
        device = tvm.device(target.name)
        machine = relax.VirtualMachine(
            executable_of(target.run(building_passes(target), fused), target), device
        )
        use_threads(target.threads)

        def waiting(*event: Any) -> int:
            device.sync()
            return instrument(*event) if instrument else 0

        if instrument:
            machine.set_instrument(instrument if target.is_synchronous else waiting)
        return self.calls_on(machine, device)

    @property
    def _names(self) -> str:
        return ", ".join(self._functions)
