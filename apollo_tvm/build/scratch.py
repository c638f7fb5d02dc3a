"""TVM's modules write themselves only to files."""

from __future__ import annotations

from pathlib import Path

import tvm

from apollo_tvm.build.temporary import temporary_folder


def bytes_written_by(module: tvm.runtime.Module, suffix: str) -> bytes:
    with temporary_folder() as folder:
        path = Path(folder, f"module.{suffix}")
        module.write_to_file(str(path))
        return path.read_bytes()
