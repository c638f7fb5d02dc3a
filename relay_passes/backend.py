"""What a back end can handle. The partition takes this as an argument and knows no target."""

from collections.abc import Callable
from dataclasses import dataclass

from relay_passes.expr.parse import VALUE_TYPES


def _at_most_two_per_byte(instructions: int, bytes_saved: int) -> bool:
    return instructions <= 2 * bytes_saved


@dataclass(frozen=True)
class Backend:
    dtypes: frozenset[str] = VALUE_TYPES
    max_operators: int = 192
    """In one micro-graph."""
    max_tensors: int = 64
    """Inputs and outputs of one micro-graph."""
    recompute_pays: Callable[[int, int], bool] = _at_most_two_per_byte
    """Whether so many extra scalar instructions cost less than storing and loading so many bytes."""
    skips_work: bool = True
    """Whether the rules of `relay_passes.needed` apply."""
    packs_rows: bool = False
    """Whether its kernels can read their sizes from a table, and so leave out a batch's padding."""
    fuses: bool = True
    """Without it, each of the source's operators is a sub-graph of its own."""
