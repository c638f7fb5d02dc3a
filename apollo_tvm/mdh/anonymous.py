"""Stages with numbers for their buffers, so that the layers of a model compare equal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.scalar import Apply, Buffer, Constant, Fold, constant
from relay_passes.expr.term import find

_UNLIKELY = 1_234_567_890  # as a constant of a model's own


@dataclass(frozen=True)
class Anonymous:
    stages: tuple[Mdh, ...]
    outputs: tuple[Buffer, ...]


def anonymous(
    stages: Sequence[Mdh], outputs: Sequence[Buffer], numbers_too: bool = False
) -> tuple[Anonymous, dict[Any, Any]]:
    """Rename the buffers by position, and return the mapping that undoes it.

    `numbers_too` also renames the constants that matter to the code, but not to the choice of a tile: those
    of float32, and zero points outside the sums. The ranges inside a sum choose its instruction.
    """
    buffers = dict.fromkeys(buffer for mdh in stages for buffer in (*mdh.inputs, *mdh.outputs))
    aliases: dict[Any, Any] = {b: type(b)(f"b{n}", b.dtype, b.size) for n, b in enumerate(buffers)}
    if numbers_too:  # no alias is whole, so none is taken for an index or a small power
        stores = [store for mdh in stages for store in mdh.stores]
        numbers, summed = find(stores, Constant), find(find(stores, Fold), Constant)
        terms = {x for each in find(stores, Apply) if each.op in ("add", "sub") for x in each.operands}
        zeros = (c for c in numbers if c.dtype == "int32" and c in terms and c not in summed)
        aliases |= {c: constant(_UNLIKELY + n, c.dtype) for n, c in enumerate(zeros)}
        aliases |= {c: constant(n + 0.5, c.dtype) for n, c in enumerate(numbers) if c.dtype == "float32"}
    renamed = Anonymous(tuple(mdh.substituted(aliases) for mdh in stages), tuple(aliases[b] for b in outputs))
    return renamed, {alias: own for own, alias in aliases.items()}
