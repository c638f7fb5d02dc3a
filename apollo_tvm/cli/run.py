"""`apollo-tvm run`."""

from __future__ import annotations

import time
import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from apollo_tvm.cli import options
from apollo_tvm.errors import InputError
from apollo_tvm.explaining.text import summary
from apollo_tvm.progress import progress_bar
from apollo_tvm.runtime.atomic import check_destination, output_file
from apollo_tvm.runtime.model import load
from apollo_tvm.runtime.model_file import is_saved_model
from apollo_tvm.runtime.signature import format_shape


def run(
    model: options.ModelOrSavedArgument,
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    output: Annotated[Path | None, typer.Option(help="Write the results to this .npz file.")] = None,
    layers: options.LayersOption = 3,
    target: options.TargetOption = options.Device.CPU,
    arch: options.ArchOption = None,
    atomics: options.AtomicsOption = False,
    tf32: options.Tf32Option = False,
    threads: options.ThreadsOption = None,
    cache: options.CacheOption = None,
    no_cache: options.NoCacheOption = False,
    tuning_log: options.TuningLogOption = None,
    no_measure: options.NoMeasureOption = False,
    cost_model: options.CostModelOption = None,
    weights: options.WeightsOption = None,
    skip_padding: options.SkipPaddingOption = None,
) -> None:
    """Compile or load a model, and run it once."""
    check_destination(output, options.files_read([model], inputs, tuning_log, cost_model))
    folder = options.choose_cache(cache, no_cache)
    screen = options.console()
    start = time.perf_counter()
    if saved := is_saved_model(model):
        if (
            layers != 3
            or arch is not None
            or atomics
            or tf32
            or tuning_log
            or cost_model
            or weights
            or skip_padding
        ):
            raise InputError(
                f"{model} is already compiled: "
                "--layers, --arch, --atomics, --tf32, --cost-model, --weights, --skip-padding and "
                "--tuning-log cannot change it"
            )
        compiled = load(model, threads=threads)
        if target != options.Device.CPU and not compiled._program.machine.gpu:
            raise InputError(f"{model} was compiled for the CPU")
        signature, given = options.fit_inputs(compiled._program.signature, inputs, shape)
        arrays = signature.made_up() if given is None else given
    else:
        from apollo_tvm.cli.models import source_to_compile  # a saved model needs none of these
        from apollo_tvm.compiler.entries import compile
        from apollo_tvm.targets import spec_of_flags, target_of

        chosen = spec_of_flags(target.value, arch, atomics=atomics)
        target_of(chosen).require_here()
        source, signature, given = source_to_compile(model, inputs, shape)
        arrays = signature.made_up() if given is None else given
        with progress_bar():
            compiled = compile(
                source,
                arrays,
                chosen,
                layers,
                atomics=atomics,
                tf32=tf32,
                threads=threads,
                cache=folder,
                tuning_log=tuning_log,
                measure=not no_measure,
                cost_model=cost_model,
                weights=weights and weights.value,
                skip_padding=skip_padding,
            )
    seconds = time.perf_counter() - start
    screen.print(f"{summary(compiled.plan)}; {'loaded' if saved else 'compiled'} in {seconds:.1f} s")
    if given is None and arrays:
        screen.print("inputs are made up; give real ones with --inputs")
    results = (compiled.new_state() if compiled._program.signature.state else compiled)(**arrays)
    named = dict(
        zip(compiled.output_names, results if isinstance(results, tuple) else [results], strict=True)
    )
    for name, array in named.items():
        preview = np.array2string(array.ravel(), precision=5, threshold=6, max_line_width=200)
        screen.print(f"{name}: {array.dtype} {format_shape(array.shape)} {preview}", soft_wrap=True)
    if output is not None:
        # `np.savez` cannot store a result that is named "file".
        with output_file(output) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in named.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array)
