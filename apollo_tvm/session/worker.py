"""The process that compiles for a session. It imports the compiler only once it knows that it must."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import threading
from contextlib import suppress
from typing import Any

NICENESS = 5  # so that requests come first, but a busy server still gets its model


def main(job: str) -> None:
    (model, outcome, compiled, wanted, _alive), path, digest, options, key = json.loads(job)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the program may well survive its Ctrl-C
    threading.Thread(target=lambda: os.read(wanted, 1) or os._exit(0), daemon=True).start()
    os.nice(NICENESS)
    from apollo_tvm.session.outcome import Outcome

    try:
        found = _outcome(model, path, digest, options, key, compiled)
    except Exception as error:  # whatever it is, the session says so and goes on
        found = Outcome(f"compiling failed ({type(error).__name__}: {error})")
    os.write(outcome, found.to_json())
    os._exit(0)


def _outcome(
    model: int, path: str | None, digest: str, options: dict[str, Any], key: str, compiled: int
) -> Any:
    from apollo_tvm.build.cache import open_cache
    from apollo_tvm.errors import InputError, ModelError
    from apollo_tvm.runtime.model_file import write_archive
    from apollo_tvm.session.outcome import Outcome
    from apollo_tvm.session.source import Source

    source, cache = Source(model, path), open_cache(options.get("cache"))
    source.digest = digest
    with suppress(OSError):  # without the lock, two processes only do the same work
        if cache:
            fcntl.lockf(cache.lock_file(), fcntl.LOCK_EX, 1, int(key[:15], 16))
    outcome = Outcome.kept(cache, key)
    if outcome and outcome.refusal:
        return outcome
    program = cache and outcome and outcome.model and cache.model(outcome.model)
    if not program:
        content = source.again()
        try:
            outcome, program = _compiled(content, options)
        except (ModelError, InputError) as error:
            outcome = Outcome(f"apollo-tvm refuses it: {error}")
        if source.weight_files:
            source.again()  # they were read by name
        if cache and outcome:
            cache.add_kernel(key, outcome.to_json())
    if program:
        with open(compiled, "wb") as file:
            write_archive(program, file)
    return outcome


def _compiled(content: str | bytes, options: dict[str, Any]) -> tuple[Any, Any]:
    from apollo_tvm.compiler.entries import program_and_key
    from apollo_tvm.frontend.onnx.file import load_onnx
    from apollo_tvm.session.description import Description
    from apollo_tvm.session.outcome import Outcome
    from apollo_tvm.session.probe import probe_of

    model = load_onnx(content)
    _refuse_what_cannot_be_compared(model)
    if options.get("skip_padding") not in (each.name for each in model.graph.input):
        options = options | {"skip_padding": None}  # a patch's options are for every model
    program, key = program_and_key(model, **options)
    return Outcome(None, key, Description.of_model(model), probe_of(model).hex()), program


def _refuse_what_cannot_be_compared(model: Any) -> None:
    from apollo_tvm.errors import ModelError
    from apollo_tvm.frontend.onnx.functions import all_nodes
    from apollo_tvm.session import peer

    for each in model.graph.output:
        if each.type.WhichOneof("value") not in ("tensor_type", None):
            raise ModelError(f"its output {each.name!r} is not a tensor")
    nodes = all_nodes([*model.graph.node, *(node for each in model.functions for node in each.node)])
    for node in nodes if peer.IS_INSTALLED else ():
        if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            raise ModelError(f"{node.op_type} would draw other numbers than ONNX Runtime's")
