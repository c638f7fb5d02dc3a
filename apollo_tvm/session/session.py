"""`apollo_tvm.InferenceSession`: ONNX Runtime's constructor and methods."""

from __future__ import annotations

import os
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import fields
from typing import Any

from apollo_tvm.errors import InputError
from apollo_tvm.options import Options
from apollo_tvm.runtime.model import Model
from apollo_tvm.session import peer
from apollo_tvm.session.binding import IOBinding
from apollo_tvm.session.description import ModelMetadata, NodeArg
from apollo_tvm.session.engines import OURS, Engines
from apollo_tvm.session.source import Source

_UNFIT = {
    "state": "a session keeps none, so use apollo_tvm.compile",
    "schedules": "they cannot be sent to its process",
}
_OF_THE_PEER = "enable_fallback", "disabled_optimizers", "read_config_from_model"
_OURS = {"shapes", *(each.name for each in fields(Options))}
_IN_NUMPY = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")
_ON_THE_CPU = peer.CPU, "AzureExecutionProvider"  # that one only adds operators which call a server


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `compile` that a session takes, without those that are left unset."""
    named = {name: value for name, value in options.items() if name not in ("layers", "shapes")}
    Options.given("InferenceSession", options.get("layers", 3), named, **_UNFIT)
    return {name: value for name, value in options.items() if value is not None}


class InferenceSession:
    """ONNX Runtime answers while the model compiles, and then our kernels do if they prove better.

    `options` are those of `apollo_tvm.compile`. `engine` and `reason` say who answers, and why.
    """

    _is_patch = False
    _defaults: Mapping[str, Any] = {}
    """What `patch_onnxruntime` was given. They are for any model, so a mask among them may be absent."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(
                f"cannot load a model from a {type(path_or_bytes).__name__}: give a path or bytes"
            )
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        # Libraries read these two of ONNX Runtime's own session.
        self._model_path = model if isinstance(model, str) else None
        self._model_bytes = model if isinstance(model, bytes) else None
        self._sess_options = sess_options
        # ONNX Runtime ignores a keyword that it does not know, and a library may count on that.
        theirs = options.keys() - _OURS if self._is_patch else options.keys() & _OF_THE_PEER
        self._of_the_peer = {name: options.pop(name) for name in theirs}
        self._own_options = checked(options)
        self.set_providers(providers, provider_options)

    @property
    def engine(self) -> str:
        """`apollo-tvm` or `onnxruntime`: the one that answers the next request."""
        self._engines.follow(0)
        return self._engines.engine

    @property
    def reason(self) -> str:
        self._engines.follow(0)
        return self._engines.reason

    @property
    def model(self) -> Model | None:
        """Our compiled model, once it answers."""
        return self._engines.model if self.engine == OURS else None

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the compile, and return whether it has ended. The next request picks the engine."""
        return self._engines.follow(timeout)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if missing := [name for name in self._required if name not in input_feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(input_feed)}).")
        if output_names and (unknown := [name for name in output_names if name not in self._output_names]):
            raise peer.error("InvalidArgument", f"Invalid output name:{unknown[0]}")
        if run_options is not None and run_options.terminate:
            raise peer.error("Fail", "the run's terminate flag is set")
        return self._engines.run(output_names or self._output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        if self.engine != OURS and not self._engines.model:
            theirs = self._engines.open_peer()
            return list(theirs.run_with_ort_values(output_names, input_dict_ort_values, run_options))
        results = self.run(output_names, input_dict_ort_values, run_options)
        return list(map(peer.originals().OrtValue.ortvalue_from_numpy, results))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """`callback` gets the results, `user_data`, and an error's text or an empty one."""

        def work() -> None:
            try:
                results, failure = self.run(output_names, input_feed, run_options), ""
            except Exception as error:  # ONNX Runtime's have no common base
                results, failure = [], str(error)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def io_binding(self) -> Any:
        """ONNX Runtime's own, if NumPy cannot hold the values or a device does."""
        values = [*self._engines.description.inputs, *self._engines.description.outputs]
        is_ours = self._is_on_the_cpu and all(_IN_NUMPY.fullmatch(each.type) for each in values)
        return IOBinding(self) if is_ours or not peer.IS_INSTALLED else self._engines.open_peer().io_binding()

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            self._engines.open_peer().run_with_iobinding(iobinding, run_options)
        elif iobinding._session is self:
            iobinding._run(run_options)
        else:
            raise ValueError("this binding belongs to another session")

    def get_inputs(self) -> list[NodeArg]:
        return deepcopy(list(self._engines.description.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return deepcopy(list(self._engines.description.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return deepcopy(list(self._engines.description.initializers))

    def get_modelmeta(self) -> ModelMetadata:
        return self._engines.description.metadata

    def get_session_options(self) -> Any:
        if self._sess_options is None and peer.IS_INSTALLED:
            return peer.originals().C.SessionOptions()
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, Any]:
        return {peer.CPU: {}} if self._is_on_the_cpu else self._engines.open_peer().get_provider_options()

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Opens the model again. A provider other than the CPU's leaves it to ONNX Runtime."""
        model = self._model_path or self._model_bytes or b""
        settings, others = self._sess_options, self._of_the_peer

        def open_peer(given: str | bytes = model) -> Any:
            return peer.originals().InferenceSession(given, settings, providers, provider_options, **others)

        engines, devices = Engines(self._model_path or "a model", open_peer), _devices(providers)
        if peer.IS_INSTALLED and (
            devices or getattr(settings, "enable_profiling", False) or _has_devices(settings)
        ):
            engines.open_peer()
            engines.stay(f"{devices[0] if devices else 'its profiler or a device'} was asked for")
        else:
            self._start(engines, model)
        inputs, outputs = engines.description.inputs, engines.description.outputs
        self._required = [each.name for each in inputs if not each.type.startswith("optional")]
        self._output_names, self._engines = [each.name for each in outputs], engines
        self._is_on_the_cpu = not devices and not _has_devices(settings)

    def disable_fallback(self) -> None:
        self._of_the_peer["enable_fallback"] = False

    def enable_fallback(self) -> None:
        self._of_the_peer["enable_fallback"] = True

    def __getattr__(self, name: str) -> Any:
        """Its rarer methods, such as `end_profiling`, are ONNX Runtime's own."""
        if (
            name.startswith("_")
            or not peer.IS_INSTALLED
            or not hasattr(peer.originals().InferenceSession, name)
        ):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._engines.open_peer(), name)

    def _start(self, engines: Engines, model: str | bytes) -> None:
        try:
            source = Source.of(model)
        except OSError as error:
            if peer.IS_INSTALLED:
                engines.open_peer()  # for its own error
            raise peer.error("NoSuchFile", f"cannot read {error.filename}: {error.strerror}") from error
        threads = getattr(self._sess_options, "intra_op_num_threads", 0)
        options = {**self._defaults, **({"threads": threads} if threads > 0 else {}), **self._own_options}
        engines.start(source, options, self._sess_options)
        names = [each.name for each in engines.description.inputs]
        if (mask := self._own_options.get("skip_padding")) not in (None, *names):
            raise InputError(f"skip_padding names {mask!r}, but the inputs are {', '.join(names)}")


def _devices(providers: Sequence[Any] | None) -> list[str]:
    """The providers that would run the model elsewhere. Like ONNX Runtime, it warns of absent ones."""
    names = [each if isinstance(each, str) else each[0] for each in providers or ()]
    others = [name for name in names if name not in _ON_THE_CPU]
    if peer.IS_INSTALLED:
        return [name for name in others if name in peer.originals().C.get_available_providers()]
    if others:
        warnings.warn(f"{others[0]} is not available, so the model runs on the CPU", stacklevel=4)
    return []


def _has_devices(sess_options: Any) -> bool:
    return bool(getattr(sess_options, "has_providers", bool)())
