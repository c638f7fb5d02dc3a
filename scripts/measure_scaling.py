"""Measure how compile time grows when a graph gets ten times as large."""

from typing import Annotated

import typer
from rich.table import Table

from apollo_tvm.cli import options
from devtools import scaling


def main(operators: Annotated[int, typer.Option(min=100, help="Of the larger graphs.")] = 2000) -> None:
    table = Table("graph", f"{operators // 10} operators, s", f"{operators}, s", "ratio", "peak memory, MB")
    for family in scaling.FAMILIES:
        small, large = (scaling.measure(family, count) for count in (operators // 10, operators))
        figures = small.seconds, large.seconds, large.seconds / small.seconds
        table.add_row(family, *(f"{each:.1f}" for each in figures), f"{large.peak_bytes / 1e6:.0f}")
    options.console().print(table)


if __name__ == "__main__":
    typer.run(main)
