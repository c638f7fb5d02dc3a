"""Compare models with stock TVM."""

import sys

import typer

from apollo_tvm.cli.compare_stock import compare
from apollo_tvm.errors import InputError, MeasuringError, ModelError

if __name__ == "__main__":
    try:
        typer.run(compare)
    except (ModelError, InputError, MeasuringError, OSError) as error:
        sys.exit(f"error: {error}")
