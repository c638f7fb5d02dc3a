"""Hold our model against ONNX Runtime on one real request."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from apollo_tvm.cost.timer import seconds_of

TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-6}  # of a result's largest value, by the bytes of its type
NARROWED_TOLERANCE = 0.3  # with `weights=`, which is meant to change the results
SPIN_SECONDS = 0.05  # for which an engine's threads stay busy after a call
TURN_SECONDS, MOST_CALLS = 0.03, 20
# A lead below this, or of a few microseconds, may be noise.
CLEAR_LEAD, CALL_SECONDS = 1.15, 1e-5


def is_warm_up(inputs: Sequence[Any]) -> bool:
    """A request that is empty, or in which no array has two different values, would show little."""
    arrays = [x for x in map(np.asarray, inputs) if x.size != 1]
    return bool(arrays) and all(x.size == 0 or (x == x.flat[0]).all() for x in arrays)


def difference(
    ours: Mapping[str, np.ndarray], theirs: Mapping[str, Any], mask: np.ndarray | None, is_narrowed: bool
) -> str | None:
    """How the results differ by more than rounding, if they do. `mask` is what `skip_padding` names."""
    for name, wanted in theirs.items():
        got = ours[name]
        if not isinstance(wanted, np.ndarray) or (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"its result {name!r} has another type or shape"
        if got.dtype.kind != "f":
            tolerance = 0.0
        else:
            tolerance = NARROWED_TOLERANCE if is_narrowed else TOLERANCES[got.itemsize]
            tolerance *= np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if mask is not None and got.shape[: mask.ndim] == mask.shape:
            got, wanted = _real_rows(got, wanted, mask)
        is_close = np.isclose(got, wanted, 0, tolerance, equal_nan=True) if tolerance else got == wanted
        if not (is_close | (got != got) & (wanted != wanted)).all():
            return f"its result {name!r} differs by up to {np.abs(got.astype(float) - wanted).max():.2g}"
    return None


def _real_rows(got: np.ndarray, wanted: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of zeros are left out if they are just those at which the mask has one value."""
    is_zero = ~got.any(tuple(range(mask.ndim, got.ndim)))
    is_padding = is_zero.any() and np.array_equal(is_zero, mask == mask[is_zero][0])
    return (got[~is_zero], wanted[~is_zero]) if is_padding else (got, wanted)


def best_seconds(call: Callable[[], object], so_far: Sequence[float]) -> float:
    """The least time of a few calls in a row, counting those that have just been made."""
    times = list(so_far)
    while len(times) < 2 or (len(times) < MOST_CALLS and sum(times) < TURN_SECONDS):
        times.append(seconds_of(call))
    return min(times)


def let_threads_rest() -> None:
    time.sleep(SPIN_SECONDS)


def is_slower(ours: float, theirs: float) -> bool:
    return ours > CLEAR_LEAD * theirs + CALL_SECONDS
