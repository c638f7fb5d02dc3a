"""The TIR by which the threads of one tile work together."""

from __future__ import annotations

from tvm import tirx

SHARED = "shared.dyn"
ATOMIC_ADD = "atomicAdd"


def barrier() -> tirx.Stmt:
    return tirx.Evaluate(tirx.op.tvm_storage_sync("shared"))
