"""What came of a session's compile, as its process reports it and as the cache keeps it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from apollo_tvm.build.cache import Cache
from apollo_tvm.build.release import COMPILER, this_cpu
from apollo_tvm.cost.records import read_tuning
from apollo_tvm.frontend.digest import digest
from apollo_tvm.session import peer
from apollo_tvm.session.description import Description
from apollo_tvm.session.source import Source


@dataclass(frozen=True)
class Outcome:
    refusal: str | None = None
    model: str | None = None
    """Its key in the cache."""
    description: Description | None = None
    probe: str = ""
    """`probe_of` the model, in hexadecimal."""
    has_won: bool = False
    """Whether it has matched ONNX Runtime on a real request, in results and in time."""
    is_plain: bool = False
    """Whether it did so without `sess_options`. The description is then ONNX Runtime's own."""

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def of_json(text: bytes) -> Outcome:
        data = json.loads(text)
        return Outcome(
            **data | {"description": data["description"] and Description.of_json(data["description"])}
        )

    @staticmethod
    def kept(cache: Cache | None, key: str) -> Outcome | None:
        return Outcome.of_json(text) if (text := cache and cache.kernel(key)) else None


def session_key(source: Source, options: Mapping[str, Any]) -> str:
    """Of all that the outcome depends on. None of it may need the compiler, which takes seconds to import."""
    trees = Path(options["cost_model"]).read_bytes() if options.get("cost_model") else b""
    cores = len(os.sched_getaffinity(0)), os.environ.get("TVM_NUM_THREADS")
    chosen = sorted({**options, "cache": None}.items()), read_tuning(options.get("tuning_log")), cores
    # Random operators are refused only if ONNX Runtime can answer.
    has_peer = peer.IS_INSTALLED
    return digest(["session", COMPILER, source.digest, str(has_peer), repr(chosen), trees, this_cpu()])
