"""Machine code for CUDA source, kept in the bundle under a hash of the source."""

from __future__ import annotations

import hashlib
import subprocess
import tempfile
from pathlib import Path

from apollo_tvm.targets.cuda.codegen.nvrtc import compile_at_best

# Those of TVM's own nvcc command that change float32 code.
_STOCK_FLAGS = ("-O3", "--use_fast_math", "--ptxas-options=--register-usage-level=10")


def fatbin(folder: Path, source: str, arch: str, stock: bool) -> bytes:
    """One that the bundle lacks is compiled with nvcc, and kept."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:32]
    path = folder / "fatbins" / f"{'stock' if stock else 'apollo'}-{arch}-{digest}.fatbin"
    if not path.exists():
        code = _compile_as_stock(source, arch) if stock else compile_at_best(source, arch).fatbin
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # another engine may be reading it
            Path(scratch, path.name).write_bytes(code)
            Path(scratch, path.name).replace(path)
    return path.read_bytes()


def _compile_as_stock(source: str, arch: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        command = ["nvcc", "-fatbin", f"-arch={arch}", "-w", *_STOCK_FLAGS, "kernel.cu"]
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "kernel.fatbin").read_bytes()
