"""`apollo-tvm bench`."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import onnx
import typer
from rich.text import Text

from apollo_tvm.bench.batches import SERVICES, Service
from apollo_tvm.bench.deployed import DEPLOYED, Deployed
from apollo_tvm.bench.engines import (
    ENGINES,
    FIXED,
    LOWER_LAYERS,
    OURS,
    OWN_INT8,
    SORTED,
    STOCK,
    UNSCHEDULED,
    Job,
    peer_switches,
    reference_outputs,
)
from apollo_tvm.bench.generate.files import DECODERS, Decoder
from apollo_tvm.bench.generate.measure import measure
from apollo_tvm.bench.hub import HUB_MODELS, HubModel
from apollo_tvm.bench.measure import Measurement, Workers
from apollo_tvm.bench.sequences import SEQUENCES, Case
from apollo_tvm.bench.tables import beside_stock, distance_table, generation_table, model_table, suite_table
from apollo_tvm.bench.workloads import SUBGRAPHS
from apollo_tvm.cli import options
from apollo_tvm.cli.models import built_in, open_model
from apollo_tvm.errors import InputError
from apollo_tvm.runtime.atomic import check_destination, output_file
from apollo_tvm.targets import spec_of_flags, target_of

ALL_PUBLISHED, ALL_DEPLOYED, ALL_SEQUENCES, ALL_DECODERS = "models", "quantized", "sequences", "generate"
ALL_SERVICES = "batches"


def bench(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"{options.MODEL_HELP} Or a published model: {', '.join(HUB_MODELS)}, or {ALL_PUBLISHED} "
            f"for all of them. Or a deployed file: {', '.join(DEPLOYED)}, or {ALL_DEPLOYED} for all. "
            f"Or {', '.join(SEQUENCES)}, or {ALL_SEQUENCES} for those. "
            f"Or a decoder: {', '.join(DECODERS)}, or {ALL_DECODERS} for all. "
            f"Or padded batches: {', '.join(SERVICES)}, or {ALL_SERVICES} for all. "
            "Default: the twelve sub-graphs."
        ),
    ] = None,
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    against: Annotated[
        str | None, typer.Option(help="Engines to compare with, separated by commas. Default: all installed.")
    ] = None,
    ablation: Annotated[
        bool, typer.Option("--ablation", help="Compare with our own layers=0, 1 and 2.")
    ] = False,
    keep_open: Annotated[
        bool,
        typer.Option("--open", help="Compile ours with open dimensions, and use the shapes only to run."),
    ] = False,
    cpu: Annotated[
        str | None,
        typer.Option(
            metavar="x86-64-v3", help="Build for this older CPU, and hold the peers that have a switch to it."
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each engine takes.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, help="The length of a turn.")] = 0.3,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the measurements to this file.")
    ] = None,
) -> None:
    """Check and time apollo-tvm beside stock TVM and each installed peer."""
    check_destination(json_file, options.files_read(models or (), inputs))
    names = _engines(against, ablation)
    built_for = target_of(spec_of_flags("cpu", None, cpu))
    built_for.require_here()
    rows: dict[str, dict[str, Measurement]] = {}
    generated: dict[str, dict[str, Measurement]] = {}
    with Workers(peer_switches(built_for.hardware.lanes) if cpu else None) as workers:
        for model in dict.fromkeys(each for given in models or SUBGRAPHS for each in _expanded(given)):
            if model in DEPLOYED and not Path(model).is_file():
                rows |= _measure_deployed(workers, DEPLOYED[model], names, rounds, seconds, cpu)
                continue
            if model in SERVICES and not Path(model).is_file():
                rows |= _measure_service(workers, SERVICES[model], names, rounds, seconds, cpu)
                continue
            if model in DECODERS and not Path(model).is_file():
                if inputs or shape or against or ablation or cpu:
                    raise InputError(f"{model} takes only the options --rounds and --json")
                generated |= _measure_decoder(DECODERS[model], rounds)
                continue
            if model in SEQUENCES and not Path(model).is_file():
                options.console(stderr=True).print(model)
                rows[model] = _measure_case(workers, SEQUENCES[model], names, rounds, seconds, cpu)
                continue
            # Stock TVM takes minutes on a whole model, so it runs only when asked for.
            chosen = [name for name in names if name != STOCK or against or not _published(model)]
            rows[model] = measure_model(
                workers, model, inputs, shape, chosen, rounds, seconds, keep_open, cpu
            )
    tables = [suite_table(rows) if len(rows) > 1 else model_table(*rows.values())] if rows else []
    screen = options.console()
    for table in tables + [generation_table(generated)] * bool(generated):
        screen.width = max(screen.width, 13 * len(table.columns) + 20)  # never cut a figure short
        screen.print(table)
    if len(rows) > 1 and (
        deployed := {label: row for label, row in rows.items() if label.split()[0] in DEPLOYED}
    ):
        screen.print(distance_table(deployed))
    if any(STOCK in row for row in rows.values()):
        screen.print(beside_stock(list(rows.values())), soft_wrap=True)
    rows |= generated
    for model, row in rows.items():
        for name, result in row.items():
            if result.failure:
                screen.print(f"{name} failed on {model}: {result.failure}", soft_wrap=True)
    if json_file:
        data = {
            model: {n: asdict(m) | {"seconds": m.seconds} for n, m in row.items()}
            for model, row in rows.items()
        }
        with output_file(json_file) as file:
            file.write(json.dumps({"version": 1, "models": data}, indent=1).encode())
    raise typer.Exit(any(row[OURS].failure for row in rows.values()))


def _expanded(model: str) -> list[str]:
    suites = {ALL_PUBLISHED: list(HUB_MODELS), ALL_DEPLOYED: list(DEPLOYED), ALL_SEQUENCES: list(SEQUENCES)}
    suites |= {ALL_DECODERS: list(DECODERS), ALL_SERVICES: list(SERVICES)}
    return [model] if Path(model).is_file() else suites.get(model, [model])


def _measure_deployed(
    workers: Workers, deployed: Deployed, names: Sequence[str], rounds: int, seconds: float, cpu: str | None
) -> dict[str, dict[str, Measurement]]:
    if not ENGINES["onnxruntime"].installed:
        raise InputError(
            f"{deployed.name} is made and checked with the package onnxruntime, which is not installed"
        )
    rows, able = {}, [name for name in names if name != STOCK and ENGINES[name].runs(None)]
    able += [OWN_INT8.name] * (deployed.is_int8 and OWN_INT8.name in names)
    for label, inputs in deployed.cases().items():
        options.console(stderr=True).print(label)
        job = Job(deployed.file(), inputs, keep_open=True, cpu=cpu, is_approximate=True)
        job = replace(job, original=deployed.original(), samples=deployed.samples(label))
        expected = reference_outputs(Job(deployed.original(), inputs))
        rows[label] = workers.measure(job, able, expected, rounds, seconds, lambda _: None)
    return rows


def _measure_service(
    workers: Workers, service: Service, names: Sequence[str], rounds: int, seconds: float, cpu: str | None
) -> dict[str, dict[str, Measurement]]:
    able = [name for name in names if name != STOCK and ENGINES[name].runs(None)]
    rows, able = {}, able + [SORTED[name].name for name in able if name in SORTED]
    for label, job, expected in service.jobs():
        options.console(stderr=True).print(label)
        rows[label] = workers.measure(replace(job, cpu=cpu), able, expected, rounds, seconds, lambda _: None)
    return rows


def _measure_decoder(decoder: Decoder, rounds: int) -> dict[str, dict[str, Measurement]]:
    if not ENGINES["onnxruntime"].installed:
        raise InputError(f"{decoder.name} is checked with the package onnxruntime, which is not installed")
    options.console(stderr=True).print(decoder.name)
    rows = {}
    for context in measure(decoder, rounds):
        rows[f"{decoder.name}, prompt of {context.length}"] = context.prompt
        rows[f"{decoder.name}, step after {context.length}"] = context.step
    return rows


def _measure_case(
    workers: Workers, case: Case, names: Sequence[str], rounds: int, seconds: float, cpu: str | None
) -> dict[str, Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        job, expected = case(Path(folder, "model.onnx"))
        able = [name for name in names if name != STOCK and ENGINES[name].runs(job.origin)]
        return workers.measure(replace(job, cpu=cpu), able, expected, rounds, seconds, lambda _: None)


def _published(model: str) -> HubModel | None:
    return None if Path(model).is_file() else HUB_MODELS.get(model)


def _engines(against: str | None, ablation: bool) -> list[str]:
    lower = [engine.name for engine in LOWER_LAYERS]
    others = [
        name for name in ENGINES if name not in (OURS, FIXED, *lower, *(x.name for x in SORTED.values()))
    ]
    if against is None:
        return (
            [*lower, OURS]
            if ablation
            else [OURS, *(x for x in others if ENGINES[x].installed and x != UNSCHEDULED)]
        )
    chosen = list(dict.fromkeys(against.lower().replace(",", " ").split()))
    for name in chosen:
        if name not in others:
            raise InputError(f"unknown engine {name!r}; choose from {', '.join(others)}")
        if not ENGINES[name].installed:
            raise InputError(f"{name} needs the package {ENGINES[name].package}, which is not installed")
    return [*lower * ablation, OURS, *chosen]


def measure_model(
    workers: Workers,
    model: str,
    inputs: Path | None,
    shapes: Sequence[str] | None,
    names: Sequence[str],
    rounds: int,
    seconds: float,
    keep_open: bool = False,
    cpu: str | None = None,
) -> dict[str, Measurement]:
    progress = options.console(stderr=True)
    with tempfile.TemporaryDirectory() as folder, progress.status(Text(model)) as status:

        def announce(step: str) -> None:
            status.update(Text(f"{model}: {step}"))
            if not progress.is_terminal and "round" not in step:
                progress.print(f"{model}: {step}")

        if published := _published(model):
            announce("exporting")
            path = published.onnx_file()
            given = open_model(str(path), inputs, shapes)[2] if inputs or shapes else None
            job = Job(path, given or published.inputs(), published)
        else:
            proto, signature, given = open_model(model, inputs, shapes)
            job = Job(Path(model), signature.made_up() if given is None else given, built_in(model))
            if job.origin:
                job = replace(job, path=Path(folder, "model.onnx"))
                onnx.save(proto, job.path)
        able = [name for name in names if ENGINES[name].runs(job.origin)]
        return workers.measure(
            replace(job, keep_open=keep_open, cpu=cpu),
            able,
            reference_outputs(job),
            rounds,
            seconds,
            announce,
        )
