"""`apollo-tvm tune`."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import tvm
import typer
from rich import box
from rich.table import Table
from rich.text import Text

from apollo_tvm.build.link import require_linker
from apollo_tvm.cli import options
from apollo_tvm.cli.models import source_to_compile
from apollo_tvm.compiler.entries import compile
from apollo_tvm.errors import InputError
from apollo_tvm.explain.text import summary
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.plan.sizes import typical_sizes
from apollo_tvm.runtime.signature import Signature
from apollo_tvm.runtime.threads import thread_count
from apollo_tvm.targets import spec_of_flags, target_of
from apollo_tvm.tuning.side_by_side import side_by_side
from apollo_tvm.tuning.timing import Place, Tracker
from apollo_tvm.tuning.tuner import Outcome, Tuner, sites_of
from apollo_tvm.tuning.workers import Worker, server_count
from relay_passes.bindings import known_shape
from relay_passes.expr.parse import Parser

CHECK_SECONDS = 4  # for timing the whole model, tuned and not


def tune(
    model: options.ModelArgument,
    log: Annotated[Path, typer.Option(help="The tuning log to add to.", show_default=False)],
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="For the whole command.")] = 300,
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    layers: options.LayersOption = 3,
    target: options.TargetOption = options.Device.CPU,
    arch: options.ArchOption = None,
    cpu: options.CpuOption = None,
    threads: options.ThreadsOption = None,
    rpc: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Measure through this RPC tracker.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="Of the tracker's servers to use.")] = None,
    time_limit: Annotated[float, typer.Option(min=0.001, metavar="SECONDS", help="For one candidate.")] = 20,
) -> None:
    """Measure other tiles and parameters for the slowest kernels, and log the winners."""
    start = time.monotonic()
    options.check_destination(log)
    tracker, earlier = _tracker(rpc, key), log if log.exists() else None
    settings = Options(layers, threads=threads, tuning_log=earlier, measure=tracker is None)
    _ = settings.tuning  # damage is reported before the long work
    chosen = target_of(spec_of_flags(target.value, arch, cpu), settings)
    if tracker is None:
        chosen.require_here()
    require_linker()
    place = Place(thread_count(threads), chosen.name, chosen.is_synchronous, tracker)
    workers = [Worker(place, time_limit) for _ in range(server_count(tracker) if tracker else 1)]
    source, signature, arrays = source_to_compile(model, inputs, shape)
    shapes, screen, progress = options.parse_shapes(shape), options.console(), options.console(stderr=True)

    with progress.status("planning") as status:

        def report(step: str) -> None:
            line = f"{time.monotonic() - start:4.0f} of {budget:g} s  {step}"
            status.update(Text(line)) if progress.is_terminal else progress.print(line)

        def compiled(tuning_log: Path | None) -> Any:
            return compile(
                source, arrays, chosen.spec, layers, shapes=shapes, threads=threads, tuning_log=tuning_log
            )

        module = to_relax(source, arrays, shapes)[0]
        examples = arrays or options.made_up_inputs(_with_typical_sizes(signature, module))
        sites = sites_of(module, chosen, settings)
        del module
        plain = None if tracker else _tried_once(compiled(None), examples, arrays is None)
        checking = 0 if tracker else time.monotonic() - start + CHECK_SECONDS
        tuner = Tuner(sites, Path(model).stem, chosen, log)
        try:
            outcomes = tuner.run(workers, start + budget - checking, report)
        except KeyboardInterrupt:
            progress.print(
                f"interrupted; every measurement is in {log}, and the same command goes on from there"
            )
            raise typer.Exit(130) from None
        screen.print(_table(outcomes))
        for reason in tuner.skipped:
            screen.print(f"not tuned: {reason}", soft_wrap=True)
        if plain and any(each.verdict.seconds < each.verdict.default_seconds for each in outcomes):
            report("timing the whole model")
            _check_whole_model(plain, compiled(log), examples, tuner.revoke, screen.print)
    screen.print(f"use it with --tuning-log {log}, or compile(..., tuning_log=...)", soft_wrap=True)


def _tried_once(model: Any, arrays: options.Arrays, made_up: bool) -> Any:
    """Before the budget is spent."""
    try:
        model(**arrays)
    except InputError as error:
        raise InputError(
            f"{error}{'; the inputs are made up, so give real ones with --inputs' * made_up}"
        ) from None
    return model


def _check_whole_model(
    plain: Any, tuned: Any, arrays: options.Arrays, revoke: Callable[[], None], say: Callable[[str], None]
) -> None:
    """Kernels are measured alone, and may fare differently in the caches that their neighbours leave."""
    before, after = side_by_side([lambda: plain(**arrays), lambda: tuned(**arrays)], CHECK_SECONDS)
    say(summary(tuned.plan))
    say(f"the model took {before * 1e3:.4g} ms, and takes {after * 1e3:.4g} ms tuned ({before / after:.2f}×)")
    if after > before:
        revoke()
        say("that is no gain, so the log now keeps the defaults")


def _with_typical_sizes(signature: Signature, module: tvm.IRModule) -> Signature:
    """Those that the kernels are planned and measured at."""
    typical = Parser(typical_sizes(module), {}).index
    shapes = ([typical(extent).hint for extent in known_shape(each) or []] for each in module["main"].params)
    return signature.fixed(
        None, {each.name: shape for each, shape in zip(signature.inputs, shapes, strict=True)}
    )


def _tracker(address: str | None, key: str | None) -> Tracker | None:
    if address is None and key is None:
        return None
    if address is None or key is None:
        raise InputError("give --rpc and --key together")
    host, _, port = address.strip().rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"cannot read --rpc {address!r}: write it as HOST:PORT")
    return Tracker(host.strip("[]"), int(port), key)


def _table(outcomes: Sequence[Outcome]) -> Table:
    table = Table("kernel", "uses", "candidates", "default µs", "tuned µs", "choice", box=box.SIMPLE_HEAD)
    for each in sorted(outcomes, key=lambda each: -each.uses * each.verdict.default_seconds):
        times = (f"{seconds * 1e6:,.1f}" for seconds in (each.verdict.default_seconds, each.verdict.seconds))
        table.add_row(Text(each.kernel), str(each.uses), str(each.tried), *times, each.verdict.choice)
    return table
