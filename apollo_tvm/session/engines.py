"""Which engine answers a session's requests: ONNX Runtime at first, and ours once it has proved itself."""

from __future__ import annotations

import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from apollo_tvm.build.cache import open_cache
from apollo_tvm.errors import BAD_INDEX, InputError, ModelError
from apollo_tvm.runtime.heap import trim_heap
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.threads import thread_count
from apollo_tvm.session import comparison, peer
from apollo_tvm.session.background import Compile
from apollo_tvm.session.description import Description
from apollo_tvm.session.outcome import Outcome, session_key
from apollo_tvm.session.probe import replaces_weights
from apollo_tvm.session.source import Source

OURS, THEIRS = "apollo-tvm", "onnxruntime"
MOST_RACES = 3  # a first request, such as a warm-up, may be unlike the rest
Feed = Mapping[str, Any]
_log = logging.getLogger("apollo_tvm")


class Engines:
    """`open_peer` makes ONNX Runtime's session of the model, or of the bytes or path that it is given."""

    description: Description

    def __init__(self, label: str, open_peer: Callable[..., Any]) -> None:
        self._label, self._open_peer = label, open_peer
        self.engine, self.reason = THEIRS, ""
        self.model: Model | None = None
        self._source: Source | None = None
        self._compile: Compile | None = None
        self._peers: dict[int, Any] = {}
        """By the process that opened it."""
        self._locks: dict[int, threading.Lock] = {}  # a fork may leave its parent's taken
        self._lost: set[object] = set()
        """The shapes of the requests on which ours was slower."""

    def __del__(self) -> None:
        self._close_peer()

    def stay(self, reason: str, level: int = logging.INFO) -> None:
        """Leave every request to ONNX Runtime."""
        if not peer.IS_INSTALLED:
            raise ModelError(
                f"{self._label}: {reason}; ONNX Runtime, which could answer instead, is not installed"
            )
        self.model = self._compile = None
        self._answer_by(THEIRS, reason, level)

    def start(self, source: Source, options: Mapping[str, Any], sess_options: Any) -> None:
        """`sess_options` may change the peer's weights and shapes, so results are then compared again."""
        self._sess_options = sess_options if peer.IS_INSTALLED else None
        self._cache = cache = open_cache(options.get("cache"))
        self._options, self._key = options, session_key(source, options)
        outcome = self._outcome = Outcome.kept(cache, self._key) or Outcome()
        program = cache and outcome.model and cache.model(outcome.model)
        model = Model(program, thread_count(options.get("threads"))) if program else None
        if model and outcome.description and outcome.is_plain and self._sess_options is None:
            self.description, self.model, self._source = outcome.description, model, source
            self._answer_by(OURS, "it is in the cache, and has matched ONNX Runtime before")
            return
        if peer.IS_INSTALLED:
            self.open_peer()
        self._source = source
        if outcome.refusal:
            self.stay(outcome.refusal)
        elif model:
            self._offer(model)
        else:
            self._compile = Compile.shared(source, options, self._key)
            self._answer_by(THEIRS, "apollo-tvm is compiling it")
            self.follow(0 if peer.IS_INSTALLED else None)

    def open_peer(self) -> Any:
        """ONNX Runtime's session, which is opened again if it has been freed."""
        for session in list(self._peers.values()):
            return session
        session = self._open_peer(self._source.again()) if self._source else self._open_peer()
        if not hasattr(self, "description"):
            self.description = Description.of_session(session)
        return self._peers.setdefault(os.getpid(), session)

    def follow(self, seconds: float | None) -> bool:
        """Wait so long for the compile, and take its result. Returns whether it has ended."""
        if (compiling := self._compile) is None:
            return True
        if (outcome := compiling.outcome(seconds)) is None:
            return False
        with self._lock():
            if self._compile is compiling:
                self._outcome = outcome
                if outcome.refusal:
                    self.stay(
                        outcome.refusal, logging.INFO if "refuses" in outcome.refusal else logging.WARNING
                    )
                else:
                    self._offer(compiling.model(self._options.get("threads")))
                self._compile = None
        return True

    def run(self, names: Sequence[str], feed: Feed, run_options: Any) -> list[Any]:
        self.follow(0)
        # An override, or an adapter in the options, replaces weights that our kernels have as constants.
        is_plain = not self.description.initializers or (
            run_options is None and len(feed) == len(self.description.inputs)
        )
        if (model := self.model) is None or not is_plain:
            return self.open_peer().run(names, feed, run_options)  # type: ignore[no-any-return]
        if self.engine == OURS:
            return self._run_ours(model, names, feed, run_options)
        is_idle = _shapes(feed) in self._lost or comparison.is_warm_up(list(map(_array, feed.values())))
        if is_idle or not (lock := self._lock()).acquire(blocking=False):
            return self.open_peer().run(names, feed, run_options)  # type: ignore[no-any-return]
        try:
            results = self._race(model, feed, run_options)
        finally:
            lock.release()
        return [results[name] for name in names]

    def _run_ours(self, model: Model, names: Sequence[str], feed: Feed, run_options: Any) -> list[Any]:
        """ONNX Runtime is more lenient about open dimensions, so it gets a request that we refuse."""
        try:
            results = _results(model, feed)
        except InputError as error:
            if not peer.IS_INSTALLED or BAD_INDEX in str(error) or not _has_right_types(model, feed):
                raise peer.error("InvalidArgument", error) from None
            _log.info("%s: ONNX Runtime answers a request that apollo-tvm refuses: %s", self._label, error)
            return self.open_peer().run(names, feed, run_options)  # type: ignore[no-any-return]
        return [results[name] for name in names]

    def _race(self, model: Model, feed: Feed, run_options: Any) -> dict[str, Any]:
        """Decide on this request, and return ONNX Runtime's results."""
        theirs, start = partial(self.open_peer().run, None, feed, run_options), time.perf_counter()
        wanted = dict(zip((each.name for each in self.description.outputs), theirs(), strict=True))
        first, is_timed = time.perf_counter() - start, not self._outcome.has_won
        if self.model is not model:
            return wanted
        their_seconds = comparison.best_seconds(theirs, [first]) if is_timed else 0
        if is_timed:
            comparison.let_threads_rest()
        try:
            start, got = time.perf_counter(), _results(model, feed)
        except InputError as error:
            self._lose(feed, f"apollo-tvm refuses a request: {error}")
            return wanted
        except Exception as error:  # whatever it is, the request has its answer
            self.stay(f"apollo-tvm fails on a request ({type(error).__name__}: {error})", logging.WARNING)
            return wanted
        first, mask = time.perf_counter() - start, feed.get(self._options.get("skip_padding", ""))
        mask = None if mask is None else np.asarray(_array(mask))
        if why := comparison.difference(got, wanted, mask, bool(self._options.get("weights"))):
            self.stay(f"apollo-tvm does not match it: {why}", logging.WARNING)
            return wanted
        reason = "it matches ONNX Runtime's results"
        if is_timed:
            our_seconds = comparison.best_seconds(partial(_results, model, feed), [first])
            times = f"{our_seconds * 1e3:.3g} ms against {their_seconds * 1e3:.3g} ms"
            if comparison.is_slower(our_seconds, their_seconds):
                self._lose(feed, f"apollo-tvm is slower: {times}")
                return wanted
            reason += f", in {times}"
        outcome = replace(self._outcome, has_won=True)
        if self._sess_options is None:
            outcome = replace(outcome, description=self.description, is_plain=True)
        if self._cache and outcome != self._outcome:
            self._cache.add_kernel(self._key, outcome.to_json())
        self._answer_by(OURS, reason)
        del theirs
        self._close_peer()
        trim_heap()
        return wanted

    def _lose(self, feed: Feed, reason: str) -> None:
        self._lost.add(_shapes(feed))
        if len(self._lost) < MOST_RACES:
            self._answer_by(THEIRS, reason)
        else:
            self.stay(reason)

    def _offer(self, model: Model) -> None:
        self.model = model
        probe = bytes.fromhex(self._outcome.probe)
        if self._sess_options is not None and replaces_weights(probe, self._sess_options):
            self.stay("its session options replace weights")
        elif peer.IS_INSTALLED:
            self._answer_by(THEIRS, "apollo-tvm has compiled it, and is compared on the next request")
        elif self._outcome.description:
            self.description = self._outcome.description
            self._answer_by(OURS, "ONNX Runtime is not installed")

    def _answer_by(self, engine: str, reason: str, level: int = logging.INFO) -> None:
        self.engine, self.reason = engine, reason
        if engine == OURS or peer.IS_INSTALLED:
            _log.log(level, "%s is answered by %s: %s", self._label, engine, reason)

    def _close_peer(self) -> None:
        """A fork lacks the threads of its parent's session, and freeing that would wait for them forever."""
        peers, self._peers = vars(self).get("_peers", {}), {}
        for session in (each for process, each in peers.items() if process != os.getpid()):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


def _array(value: Any) -> Any:
    """Of an `OrtValue`; anything else is passed on as it is."""
    return value.numpy() if hasattr(value, "_ortvalue") else value


def _shapes(feed: Feed) -> object:
    return tuple(np.shape(_array(each)) for each in feed.values())


def _results(model: Model, feed: Feed) -> dict[str, np.ndarray]:
    results = model(**{name: _array(each) for name, each in feed.items()})
    return dict(zip(model.output_names, results if type(results) is tuple else [results], strict=True))


def _has_right_types(model: Model, feed: Feed) -> bool:
    """Whether a request has the names, types and ranks that any engine needs. A scalar may have any."""
    arrays = {name: _array(each) for name, each in feed.items()}
    return arrays.keys() == set(model.input_names) and all(
        getattr(arrays[x.name], "dtype", x.dtype) == x.dtype
        and (not x.shape or np.ndim(arrays[x.name]) == len(x.shape))
        for x in model.inputs
    )
