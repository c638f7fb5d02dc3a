"""A convolution's gradients, one at a time."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

aten = torch.ops.aten


def _separate_gradients(gradient: Any, x: Any, weight: Any, *rest: Any) -> Any:
    """One call for each gradient, so that each goes to whichever is faster for it."""
    *options, wanted = rest
    if list(wanted) in ([True, False, False], [False, True, False]):
        return NotImplemented
    single = partial(aten.convolution_backward, gradient, x, weight, *options)
    return (
        single([True, False, False])[0] if wanted[0] else None,
        single([False, True, False])[1] if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None,
    )


SEPARATE_GRADIENTS = {aten.convolution_backward.default: _separate_gradients}
