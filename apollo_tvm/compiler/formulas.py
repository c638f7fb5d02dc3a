"""Tell a table that follows from a formula from a learned weight, by its numbers.

A file holds both as plain constants. But a network is trained to bear noise in its weights, and not in its
rotary angles, Fourier roots, filter banks or interpolation matrices.
"""

from __future__ import annotations

import numpy as np

LINES, SHORTEST_LINE, LONGEST_LINE = 256, 8, 4096
SMOOTH = 0.03  # of a line's size; bfloat16's rounding leaves a quarter of this, and learning leaves about 1


def follows_a_formula(table: np.ndarray) -> bool:
    return _is_a_bank_of_filters(table) or any(_has_waves(table, axis) for axis in range(table.ndim))


def _is_a_bank_of_filters(table: np.ndarray) -> bool:
    """Whether it is mostly 0 and otherwise positive, as a mel scale or an interpolation is."""
    return bool(table.min() == 0 and 2 * np.count_nonzero(table) <= table.size)


def _has_waves(table: np.ndarray, axis: int) -> bool:
    """Whether most lines along the axis are sinusoids or straight: `x[n - 1] + x[n + 1] = c * x[n]`."""
    if table.shape[axis] < SHORTEST_LINE:
        return False
    moved = np.moveaxis(table, axis, -1)[None]
    picked = np.unique(np.linspace(0, moved[..., 0].size - 1, LINES).astype(int))
    lines = moved[..., :LONGEST_LINE][np.unravel_index(picked, moved.shape[:-1])].astype(float)
    middle, around = lines[:, 1:-1], lines[:, :-2] + lines[:, 2:]
    with np.errstate(all="ignore"):
        # Medians pass over the seam where a table turns from cosines to sines.
        factor = np.median(np.nan_to_num(around / middle), 1, keepdims=True)
        misfit = np.median(np.abs(around - factor * middle), 1)
    return bool(np.mean(misfit < SMOOTH * np.median(np.abs(middle), 1)) > 0.5)
