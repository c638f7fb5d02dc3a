"""Note for the planner how small the open sizes can be, and which of them are likely to be long."""

from __future__ import annotations

import contextlib
import json
import math
import re

import tvm

from apollo_tvm.frontend.sizes.checks import sizes_bound_by
from apollo_tvm.frontend.sizes.conditions import uncertain_conditions
from apollo_tvm.frontend.sizes.least_sizes import LeastSizes
from apollo_tvm.plan.sizes import NOTED_SIZES
from relay_passes.bindings import entry_functions, known_shape, module_bindings, op_name
from relay_passes.derived_sizes import derived_sizes
from relay_passes.expr.index import SIZE_HINT, ZERO, Index, Size, as_index, product
from relay_passes.expr.parse import Unreadable, parse_shape
from relay_passes.expr.term import find, substitute

_WINDOWED = re.compile(r"nn\.(conv|max_pool|avg_pool)\dd")
_FEWEST_POSITIONS = 48  # of a network's smallest image, which is commonly 7×7
_LONGEST = 1 << 18  # the most positions that an input is taken to have


def NoteSizes() -> tvm.transform.Pass:
    """This reads convolutions and pools, so it runs while they are still operators."""

    def note(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        noted = _long_sizes(module), _least_sizes(module)
        return module.with_attr(NOTED_SIZES, json.dumps(noted)) if any(noted) else module

    return tvm.transform.module_pass(note, 0, "NoteSizes")


def _least_sizes(module: tvm.IRModule) -> dict[str, int]:
    """From the conditions that each function checks first. Then `n // 5 - 1` is known not to be negative."""
    by_name: dict[str, int] = {}
    for _, function in entry_functions(module):
        sizes = LeastSizes()
        if given := {size for parameter in function.params for size in sizes_bound_by(parameter)}:
            for condition in uncertain_conditions(module, function.body):
                if condition.low is ZERO and not condition.exact:
                    sizes.learn(condition.high)
        for size in given:
            by_name[str(size)] = min(sizes.least.get(size, 0), by_name.get(str(size), math.inf))  # type: ignore[assignment]
    return {name: least for name, least in by_name.items() if least}


def _long_sizes(module: tvm.IRModule) -> dict[str, int]:
    """A network that shrinks its input much is given a long one: a second of sound, or a whole image."""
    definitions, typical = derived_sizes(module), dict[Size, Index]()
    for call in (each.value for each in module_bindings(module)):
        if _WINDOWED.fullmatch(op_name(call) or "") and known_shape(call) is not None:
            with contextlib.suppress(Unreadable):
                axes = zip(call.attrs.out_layout, parse_shape(known_shape(call)), strict=False)  # type: ignore[arg-type]
                _lengthen(typical, product(substitute([n for axis, n in axes if axis in "DHW"], definitions)))
    return {str(size): length.hint for size, length in typical.items()}


def _lengthen(typical: dict[Size, Index], positions: Index) -> None:
    while sizes := find([positions], Size):
        now = {size: typical.get(size, as_index(SIZE_HINT)) for size in sizes}
        if (
            substitute([positions], now)[0].hint >= _FEWEST_POSITIONS
            or product(now.values()).hint >= _LONGEST
        ):
            return
        typical |= {size: 2 * length for size, length in now.items()}
