"""Let Ctrl-C end a loop."""

from __future__ import annotations

from tvm import tirx


def check_signals() -> tirx.Stmt:
    """Where there is no Python, there are no signals to find."""
    report = tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", "EnvErrorAlreadySet", "")
    throw = tirx.SeqStmt([tirx.Evaluate(report), tirx.Evaluate(tirx.tvm_throw_last_error())])
    return tirx.IfThenElse(tirx.call_extern("int32", "TVMFFIEnvCheckSignals") != 0, throw, None)
