"""The `apollo-tvm` command."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from apollo_tvm.errors import InputError, MeasuringError, ModelError, NoGpuError

COMMANDS = ("run", "compile", "explain", "bench", "tune", "runtime")


def application(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_common_options)
    for name in commands:
        app.command()(getattr(importlib.import_module(f"{__name__}.{name}"), name))
    return app


def main() -> None:
    first = "".join(sys.argv[1:2])  # only what it needs is imported: `run` may do without the compiler
    needed = [first] if first in COMMANDS else [] if first == "--version" else COMMANDS
    try:
        application(needed)(prog_name="apollo-tvm")
    except (ModelError, InputError, NoGpuError, MeasuringError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")


def _print_version(wanted: bool) -> None:
    if wanted:
        ours, theirs = map(importlib.metadata.version, ("apollo-tvm", "apache-tvm"))
        typer.echo(f"apollo-tvm {ours} (TVM {theirs})")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile ONNX models to fused kernels with Apache TVM."""
