"""Pack a folder that checks and times the workloads on a GPU machine without TVM."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from apollo_tvm.cli import options
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.targets import spec_of_flags, target_of
from devtools.bundle.pack import add_checks, add_cpu_rows, add_tvm_ffi, pack
from devtools.bundle.rows import ON_CORES, ROWS


def main(
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    workloads: Annotated[list[str] | None, typer.Argument(help=f"Default: all of {', '.join(ROWS)}.")] = None,
    target: options.TargetOption = options.Device.CUDA,
    arch: options.ArchOption = None,
    python: Annotated[str, typer.Option(help="The other machine's Python version.")] = "3.12",
) -> None:
    """Build the workloads into OUT. On the other machine, run `python OUT/run.py --json FILE`."""
    chosen, rows = target_of(spec_of_flags(target.value, arch)), list(dict.fromkeys(workloads or ROWS))
    pack(out, chosen, rows, typer.echo)
    typer.echo("building the checks, and the rows for the CPU")
    add_checks(out, chosen)
    add_cpu_rows(out, [row for row in rows if row in ON_CORES])
    add_tvm_ffi(out, python)
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    typer.echo(f"packed {decimal(size)}; run it with: python {out / 'run.py'} --json results.json")


if __name__ == "__main__":
    try:
        typer.run(main)
    except (ModelError, InputError, OSError) as error:
        sys.exit(f"error: {error}")
