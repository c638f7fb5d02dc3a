"""A hash of some MDHs that is the same in every process, whatever their tensors are called."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.index import Index, Size
from relay_passes.expr.scalar import Buffer, without_rare_cases
from relay_passes.expr.term import Term, walk


def structure_key(stages: Sequence[Mdh], outputs: Sequence[Buffer]) -> str:
    stages = [mdh.rewritten(without_rare_cases) for mdh in stages]
    buffers = dict.fromkeys(buffer for mdh in stages for buffer in (*mdh.inputs, *mdh.outputs))
    numbers = {buffer: n for n, buffer in enumerate(buffers)}
    hashes: dict[Term, str] = {}

    def text(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({','.join(map(text, value))})"
        if not isinstance(value, Term):
            return repr(value)
        for term in walk([value], lambda term: term not in hashes):
            if term not in hashes:
                hashes[term] = _hash(type(term).__name__ + text(parts(term)))
        return hashes[value]

    def parts(term: Any) -> list[Any]:
        if isinstance(term, Index):  # its terms are in the order in which this process met their atoms
            return sorted(text([*sorted(map(text, atoms)), factor]) for atoms, factor in term.terms)
        if isinstance(term, Buffer):
            return [numbers[term], term.dtype, term.size]
        return (
            [str(term), term.hint]
            if isinstance(term, Size)
            else [getattr(term, f.name) for f in fields(term)]
        )

    return _hash(text([[mdh.kept, mdh.reduced, mdh.stores, mdh.block] for mdh in stages] + [outputs]))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
