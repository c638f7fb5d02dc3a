"""`apollo-tvm compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from apollo_tvm.build.link import require_linker
from apollo_tvm.cli import options
from apollo_tvm.cli.models import source_to_compile
from apollo_tvm.compiler import entries
from apollo_tvm.errors import InputError
from apollo_tvm.explaining.text import summary
from apollo_tvm.runtime.atomic import check_destination
from apollo_tvm.targets import spec_of_flags


def compile(
    model: options.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.", show_default=False)],
    inputs: Annotated[Path | None, typer.Option(help="An .npz file whose arrays fix the shapes.")] = None,
    shape: options.ShapeOption = None,
    layers: options.LayersOption = 3,
    target: options.TargetOption = options.Device.CPU,
    arch: options.ArchOption = None,
    cpu: options.CpuOption = None,
    atomics: options.AtomicsOption = False,
    threads: options.ThreadsOption = None,
    cache: options.CacheOption = None,
    no_cache: options.NoCacheOption = False,
    tuning_log: options.TuningLogOption = None,
    no_measure: options.NoMeasureOption = False,
    cost_model: options.CostModelOption = None,
    weights: options.WeightsOption = None,
) -> None:
    """Compile a model to one file, for `run` and `apollo_tvm.load`."""
    check_destination(output)
    if output.exists() and any(
        each and Path(each).exists() and output.samefile(each) for each in (model, inputs)
    ):
        raise InputError(f"cannot write {output}: it is an input of this command")
    chosen = spec_of_flags(target.value, arch, cpu, atomics)
    folder = options.choose_cache(cache, no_cache)
    require_linker()
    start = time.perf_counter()
    source, _, arrays = source_to_compile(model, inputs, shape)
    with options.console(stderr=True).status("compiling"):
        compiled = entries.compile(
            source,
            arrays,
            chosen,
            layers,
            shapes=options.parse_shapes(shape),
            atomics=atomics,
            threads=threads,
            cache=folder,
            tuning_log=tuning_log,
            measure=not no_measure,
            cost_model=cost_model,
            weights=weights and weights.value,
        )
        compiled.save(output)
    screen = options.console()
    screen.print(f"{summary(compiled.plan)}; compiled in {time.perf_counter() - start:.1f} s")
    screen.print(f"wrote {output} ({output.stat().st_size / 1e6:.1f} MB)", soft_wrap=True)
