"""`apollo-tvm runtime`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from apollo_tvm.export.runtime import copy_runtime, require_empty


def runtime(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.", show_default=False)],
) -> None:
    """Write only what loading a saved model needs, for the PYTHONPATH of a small container."""
    require_empty(folder)
    copy_runtime(folder)
    size = sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())
    typer.echo(f"wrote {folder} ({size / 1e6:.1f} MB); it needs this version of Python, and NumPy")
