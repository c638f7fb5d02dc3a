"""Time a new process that imports, loads a model and answers once, beside ONNX Runtime's. For Linux."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.table import Table

import apollo_tvm
from apollo_tvm.cli import options
from apollo_tvm.cli.models import open_model

START = "import sys, numpy; inputs = dict(numpy.load(sys.argv[2]))"
END = "print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line), flush=True)"
OURS = "import apollo_tvm; apollo_tvm.load(sys.argv[1])(**inputs)"
THEIRS = "import onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs)"


def first_answer(code: str, model: Path, inputs: Path) -> tuple[float, float]:
    """Seconds, less the process's exit, and its peak memory in MB."""
    command, start = (
        [sys.executable, "-c", f"{START}; {code}; {END}", str(model), str(inputs)],
        time.perf_counter(),
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        kibibytes = int(process.stdout.readline())
        return time.perf_counter() - start, kibibytes * 1024 / 1e6


def main(
    model: Annotated[Path, typer.Argument(help="An ONNX file. Its open dimensions stay open.", exists=True)],
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    rounds: Annotated[int, typer.Option(min=1)] = 9,
) -> None:
    signature, given = open_model(str(model), inputs, shape)[1:]
    with tempfile.TemporaryDirectory() as folder:
        saved, arrays = Path(folder, "saved"), Path(folder, "inputs.npz")
        np.savez(arrays, allow_pickle=False, **signature.made_up() if given is None else given)
        apollo_tvm.compile(model).save(saved)
        turns = [
            (first_answer(OURS, saved, arrays), first_answer(THEIRS, model, arrays)) for _ in range(rounds)
        ]
    table = Table("", "seconds", "peak MB")
    for name, runs in zip(("apollo-tvm", "ONNX Runtime"), zip(*turns, strict=True), strict=True):
        seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
        table.add_row(name, f"{seconds:.2f}", f"{megabytes:.0f}")
    options.console().print(table)


if __name__ == "__main__":
    try:
        typer.run(main)
    except (apollo_tvm.InputError, apollo_tvm.ModelError) as error:
        sys.exit(f"error: {error}")
