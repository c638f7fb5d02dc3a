"""Stages with numbers for their buffers, so that the layers of a model compare equal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.scalar import Buffer


@dataclass(frozen=True)
class Anonymous:
    stages: tuple[Mdh, ...]
    outputs: tuple[Buffer, ...]


def anonymous(stages: Sequence[Mdh], outputs: Sequence[Buffer]) -> tuple[Anonymous, dict[Buffer, Buffer]]:
    """With the way back to their own buffers."""
    buffers = dict.fromkeys(buffer for mdh in stages for buffer in (*mdh.inputs, *mdh.outputs))
    aliases = {buffer: type(buffer)(f"b{n}", buffer.dtype, buffer.size) for n, buffer in enumerate(buffers)}
    renamed = Anonymous(tuple(mdh.substituted(aliases) for mdh in stages), tuple(aliases[b] for b in outputs))
    return renamed, {alias: buffer for buffer, alias in aliases.items()}
