"""Stages with numbers for their buffers, so that the layers of a model compare equal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.scalar import Buffer, Constant, constant
from relay_passes.expr.term import find


@dataclass(frozen=True)
class Anonymous:
    stages: tuple[Mdh, ...]
    outputs: tuple[Buffer, ...]


def anonymous(
    stages: Sequence[Mdh], outputs: Sequence[Buffer], numbers_too: bool = False
) -> tuple[Anonymous, dict[Any, Any]]:
    """With the way back. The float32 constants matter to the code, but not to the choice of a tile."""
    buffers = dict.fromkeys(buffer for mdh in stages for buffer in (*mdh.inputs, *mdh.outputs))
    aliases: dict[Any, Any] = {b: type(b)(f"b{n}", b.dtype, b.size) for n, b in enumerate(buffers)}
    if numbers_too:  # no alias is whole, so none is taken for an index or a small power
        numbers = find([store for mdh in stages for store in mdh.stores], Constant)
        aliases |= {c: constant(n + 0.5, c.dtype) for n, c in enumerate(numbers) if c.dtype == "float32"}
    renamed = Anonymous(tuple(mdh.substituted(aliases) for mdh in stages), tuple(aliases[b] for b in outputs))
    return renamed, {alias: own for own, alias in aliases.items()}
