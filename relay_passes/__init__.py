"""Apollo's partition phase, as Relax passes that each run alone. See docs/api.md."""

from relay_passes.aggregate import Aggregate
from relay_passes.backend import Backend
from relay_passes.classify import Classify
from relay_passes.decompose import Decompose
from relay_passes.extract import ExtractSubgraphs
from relay_passes.legalize import Legalize
from relay_passes.outputs import SeparateOutputs
from relay_passes.simplify import Simplify

__all__ = [
    "Aggregate",
    "Backend",
    "Classify",
    "Decompose",
    "ExtractSubgraphs",
    "Legalize",
    "SeparateOutputs",
    "Simplify",
]
