"""The options that the commands share, and the inputs that they name."""

from __future__ import annotations

import enum
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console

from apollo_tvm.bench.workloads import WORKLOADS
from apollo_tvm.errors import InputError
from apollo_tvm.runtime.model_file import is_saved_model
from apollo_tvm.runtime.signature import Signature


class Device(str, enum.Enum):
    CPU = "cpu"
    CUDA = "cuda"


class Narrow(str, enum.Enum):
    FLOAT16 = "float16"
    INT8 = "int8"
    INT4 = "int4"


MODEL_HELP = f"An ONNX file, or a built-in workload: {', '.join(WORKLOADS)}."
ModelArgument = Annotated[str, typer.Argument(help=MODEL_HELP, show_default=False)]
MODULE_HELP = f"{MODEL_HELP} Or a Relax module: FILE.py, FILE.py:NAME or FILE.json."
ModelOrModuleArgument = Annotated[str, typer.Argument(help=MODULE_HELP, show_default=False)]
AnyModelArgument = Annotated[
    str, typer.Argument(help=f"{MODULE_HELP} Or a file that `compile` wrote.", show_default=False)
]
ModelOrSavedArgument = Annotated[
    str, typer.Argument(help=f"{MODEL_HELP} Or a file that `compile` wrote.", show_default=False)
]
InputsOption = Annotated[
    Path | None, typer.Option(help="An .npz file with one array for each input; otherwise they are made up.")
]
ShapeOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=1x128", help="Fix an input's shape. Repeatable.")
]
LayersOption = Annotated[
    int,
    typer.Option(
        min=0,
        max=3,
        help="0: no fusion; 1: loop fusion; 2: and memory stitching; 3: and parallelism stitching.",
    ),
]
TargetOption = Annotated[Device, typer.Option(help="What to compile for.")]
ArchOption = Annotated[
    str | None, typer.Option(metavar="sm_90", help="The CUDA architecture. Default: this GPU's, or sm_80.")
]
CpuOption = Annotated[
    str | None, typer.Option(metavar="x86-64-v3", help="LLVM's name of the CPU. Default: this one.")
]
AtomicsOption = Annotated[
    bool, typer.Option("--atomics", help="Let CUDA blocks add into one result, in an order that varies.")
]
Tf32Option = Annotated[
    bool, typer.Option("--tf32", help="Let a GPU round float32 factors, for its tensor cores.")
]
StateOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="'past.*=present.*'", help="An input, and the output that replaces it after a call."
    ),
]
HalfStateOption = Annotated[
    bool, typer.Option("--half-state", help="Keep a growing state in float16. It changes the results.")
]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, help="CPU threads to plan for and run on. Default: the physical cores.")
]
CacheOption = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Where compiled code is kept. Default: your cache folder."),
]
NoCacheOption = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")]
NoMeasureOption = Annotated[
    bool, typer.Option("--no-measure", help="Time nothing while compiling, so that the code is reproducible.")
]
TuningLogOption = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="What `tune` wrote, or a folder of it. Repeatable.")
]
CostModelOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Your own, from scripts/train_cost_model.py.")
]
WeightsOption = Annotated[
    Narrow | None, typer.Option(help="Store float32 weights in this type. It changes the results.")
]
SkipPaddingOption = Annotated[
    str | None,
    typer.Option(
        metavar="INPUT", help="The batch's mask. Padded rows of the results are then 0, and take no work."
    ),
]
Arrays = dict[str, np.ndarray]


def console(stderr: bool = False) -> Console:
    """Tensor names are the user's text, never markup. A pipe gets whole lines."""
    screen = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 200
    return screen


def choose_cache(folder: Path | None, no_cache: bool) -> Path | bool:
    if folder is not None and no_cache:
        raise InputError("give --cache or --no-cache, not both")
    return folder or not no_cache


def parse_state(state: Sequence[str] | None) -> dict[str, str]:
    ties = {name.strip(): output.strip() for name, _, output in (each.partition("=") for each in state or ())}
    if not all(ties.values()):
        raise InputError("--state takes INPUT=OUTPUT")
    return ties


def parse_shapes(shapes: Sequence[str] | None) -> dict[str, list[int]]:
    return dict(map(_parse_shape, shapes or ()))


def fit_inputs(
    signature: Signature, inputs: Path | None, shapes: Sequence[str] | None, default: Arrays | None = None
) -> tuple[Signature, Arrays | None]:
    arrays = _named(read_arrays(inputs), signature) if inputs else default
    signature = signature.fixed(arrays, parse_shapes(shapes))
    if arrays is not None:
        arrays = {e.name: a for e, a in zip(signature.inputs, signature.ordered((), arrays), strict=True)}
        for expected in signature.inputs:
            expected.check_dtype(arrays[expected.name].dtype.name)
            expected.check_shape(arrays[expected.name].shape, {})
    return signature, arrays


def _parse_shape(text: str) -> tuple[str, list[int]]:
    name, _, shape = text.rpartition("=")
    lengths = re.split(r"\s*[x×X*,]\s*", shape.strip(" []()").rstrip(","))
    if not name or not all(length.isdecimal() for length in lengths):
        raise InputError(f"cannot read --shape {text!r}: write it as NAME=1x128")
    return name.strip(), list(map(int, lengths))


def read_arrays(path: Path) -> Arrays:
    try:
        loaded = np.load(path)
        return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .npz file of plain arrays, or is cut short") from error


def _named(arrays: Arrays, signature: Signature) -> Arrays:
    unnamed = [f"arr_{n}" for n in range(len(signature.inputs))]  # from np.savez(path, x, y)
    if list(arrays) == unnamed and not set(unnamed) & {each.name for each in signature.inputs}:
        return {each.name: array for each, array in zip(signature.inputs, arrays.values(), strict=True)}
    return arrays


def files_read(models: Sequence[str], *others: Path | Sequence[Path] | None) -> Iterator[Path]:
    """The files that a command reads, for `check_destination`. `others` may be folders of logs."""
    for each in (
        path for given in others if given for path in ([given] if isinstance(given, Path) else given)
    ):
        yield from each.glob("*.jsonl") if each.is_dir() else [each]
    for model in models:
        yield Path(model.rpartition(":")[0])  # a script, before the name of its module
        yield (path := Path(model))
        if path.is_file() and path.suffix not in (".py", ".json") and not is_saved_model(path):
            from apollo_tvm.frontend.onnx.file import weight_files  # a saved model needs no ONNX

            yield from weight_files(path)
