"""Check the zoo's networks on each route, and time them with open sizes beside ONNX Runtime and OpenVINO."""

from __future__ import annotations

import multiprocessing
import re
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Annotated

import typer

from apollo_tvm.bench.measure import Workers
from devtools.zoo import ASIDE, ZOO, report, routes, speed


def main(
    only: Annotated[
        str, typer.Argument(help="A regular expression for the whole names of the networks.")
    ] = ".*",
    check: Annotated[
        str, typer.Option(help=f"Some of {', '.join(routes.ROUTES)}, separated by commas.")
    ] = ",".join(routes.ROUTES[:-1]),
    aside: Annotated[bool, typer.Option(help="Also run the fifth that is kept aside, to report it.")] = False,
    time: Annotated[bool, typer.Option(help="Time each network.")] = True,
    profile: Annotated[bool, typer.Option(help="List the kernels that are far from their bounds.")] = True,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each engine takes.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, help="The length of a turn.")] = 0.15,
) -> None:
    """The status is 0 only if none of ours fails or is wrong."""
    chosen, outcomes = check.replace(",", " ").split(), dict[str, speed.Outcome]()
    if unknown := set(chosen) - set(routes.ROUTES):
        raise typer.BadParameter(f"unknown route {min(unknown)!r}; choose from {', '.join(routes.ROUTES)}")
    if not (names := [name for name in ZOO if re.fullmatch(only, name) and (aside or name not in ASIDE)]):
        raise typer.BadParameter(f"no network matches {only!r}; those kept aside need --aside")
    typer.echo(report.heading(time))
    with Workers() as workers, _Apart() as apart:
        for name in names:
            outcome = outcomes[name] = speed.Outcome({route: apart.check(name, route) for route in chosen})
            if time:
                outcome.times = speed.times(ZOO[name], workers, rounds, seconds)
            if profile and outcome.speedup and name not in ASIDE:
                outcome.slow_kernels = speed.slow_kernels(ZOO[name])
            typer.echo("\n".join(report.lines_of(name, outcome)))
    for title, is_aside in (("looked at", False), ("kept aside", True)):
        if part := {name: each for name, each in outcomes.items() if (name in ASIDE) is is_aside}:
            typer.echo(report.summary(title, part))
    raise typer.Exit(any(map(report.faults, outcomes.values())))


class _Apart:
    """Checks in another process, so that a crash is a result."""

    def __enter__(self) -> _Apart:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def check(self, name: str, route: str) -> str:
        try:
            return self._pool.submit(_check, name, route).result()
        except BrokenExecutor:
            self.__enter__()
            return "crashed"


def _check(name: str, route: str) -> str:
    return routes.check(ZOO[name], route)


if __name__ == "__main__":
    typer.run(main)
