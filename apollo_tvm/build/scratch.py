"""TVM's modules write themselves only to files."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tvm


def bytes_written_by(module: tvm.runtime.Module, suffix: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"module.{suffix}")
        module.write_to_file(str(path))
        return path.read_bytes()
