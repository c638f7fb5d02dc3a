"""Measure a model's cold and cached compile, its load time, and its peak and running memory."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from apollo_tvm.cli import options
from apollo_tvm.cli.models import open_model
from apollo_tvm.errors import InputError, ModelError
from devtools import deployment


def main(
    model: Annotated[Path, typer.Argument(help="An ONNX file.", exists=True)],
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    threads: options.ThreadsOption = None,
    symbolic: Annotated[
        bool, typer.Option("--symbolic", help="Compile with open dimensions, and use the shapes only to run.")
    ] = False,
) -> None:
    try:
        signature, given = open_model(str(model), inputs, shape)[1:]
        arrays = signature.made_up() if given is None else given
        shapes = {} if symbolic else {name: array.shape for name, array in arrays.items()}
        with tempfile.TemporaryDirectory() as folder:
            steps = deployment.measure(model, arrays, shapes, threads, saved := Path(folder, "saved"))
            shared = deployment.workers_bytes(saved, arrays, threads)
    except (InputError, ModelError) as error:
        raise SystemExit(f"error: {error}") from error
    options.console().print(deployment.table(steps, deployment.weight_bytes(model)))
    typer.echo(f"{deployment.WORKERS} workers hold {shared / 1e6:.0f} MB in all, less their interpreters")


if __name__ == "__main__":
    typer.run(main)
