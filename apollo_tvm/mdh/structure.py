"""Hashes of MDHs that are the same in every process, whatever their tensors are called."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.index import Index, Size
from relay_passes.expr.scalar import Buffer, without_rare_cases
from relay_passes.expr.term import Term, walk


def structure_key(stages: Sequence[Mdh], outputs: Sequence[Buffer]) -> str:
    """What a tuning log calls these stages. It spells the names of the classes of expressions."""
    stages = [mdh.rewritten(without_rare_cases) for mdh in stages]
    buffers = dict.fromkeys(buffer for mdh in stages for buffer in (*mdh.inputs, *mdh.outputs))
    numbers = {buffer: n for n, buffer in enumerate(buffers)}

    def parts(term: Any) -> list[Any]:
        if isinstance(term, Buffer):
            return [numbers[term], term.dtype, term.size]
        return [str(term), term.hint] if isinstance(term, Size) else _fields(term)

    return _hash([[mdh.kept, mdh.reduced, mdh.stores, mdh.block] for mdh in stages] + [outputs], parts, 20)


def exact_key(value: Any) -> str:
    """A hash of every field of some dataclasses and terms. A size counts by the order in which it is met."""
    sizes: dict[Size, int] = {}

    def parts(term: Any) -> list[Any]:
        if isinstance(term, Size):
            return [sizes.setdefault(term, len(sizes)), term.hint, term.least]
        return _fields(term)

    return _hash(value, parts, 64)


def _fields(value: Any) -> list[Any]:
    return [getattr(value, each.name) for each in fields(value)]


def _hash(root: Any, parts: Callable[[Any], list[Any]], digits: int) -> str:
    hashes: dict[Term, str] = {}

    def digest(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()[:digits]

    def text(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({','.join(map(text, value))})"
        if not isinstance(value, Term):
            return type(value).__name__ + text(_fields(value)) if is_dataclass(value) else repr(value)
        for term in walk([value], lambda term: term not in hashes):
            if term not in hashes:
                hashes[term] = digest(
                    type(term).__name__ + text(unordered(term) if isinstance(term, Index) else parts(term))
                )
        return hashes[value]

    def unordered(index: Index) -> list[str]:
        """Its terms are in the order in which this process met their atoms, which must not count."""
        return sorted(text([*sorted(map(text, atoms)), factor]) for atoms, factor in index.terms)

    return digest(text(root))
