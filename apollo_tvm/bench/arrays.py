"""The few array functions that the workloads use, in each framework that runs them.

A workload is written once, against `Functions`; operators such as `+` and `@` are the arrays' own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Array = Any


@dataclass(frozen=True)
class Functions:
    constant: Callable[[np.ndarray], Array]
    sum: Callable[[Array, Sequence[int], bool], Array]
    mean: Callable[[Array, Sequence[int], bool], Array]
    sqrt: Callable[[Array], Array]
    transpose: Callable[[Array, Sequence[int]], Array]
    softmax: Callable[[Array], Array]
    log_softmax: Callable[[Array], Array]
    layer_norm: Callable[[Array, Array, Array], Array]
    gelu: Callable[[Array], Array]
    max_pool_2x2: Callable[[Array], Array]
    byte_matmul: Callable[[Array, Array], Array]
    """Sums in int32."""


EPSILON = 1e-5


def numpy_like(xp: Any, erf: Callable[[Array], Array], constant: Callable[[np.ndarray], Array]) -> Functions:
    def log_softmax(x: Array) -> Array:
        shifted = x - x.max(-1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))

    def layer_norm(x: Array, scale: Array, bias: Array) -> Array:
        return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + EPSILON) * scale + bias

    return Functions(
        constant=constant,
        sum=lambda x, axes, keep: x.sum(tuple(axes), keepdims=keep),
        mean=lambda x, axes, keep: x.mean(tuple(axes), keepdims=keep),
        sqrt=xp.sqrt,
        transpose=xp.transpose,
        softmax=lambda x: xp.exp(log_softmax(x)),
        log_softmax=log_softmax,
        layer_norm=layer_norm,
        gelu=lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
        max_pool_2x2=lambda x: x.reshape(*x.shape[:2], x.shape[2] // 2, 2, x.shape[3] // 2, 2).max((3, 5)),
        byte_matmul=lambda a, b: a.astype("int32") @ b.astype("int32"),
    )


def float64_functions() -> Functions:
    return numpy_like(np, np.vectorize(math.erf, otypes=[float]), lambda array: array.astype(float))


def jax_functions() -> Functions:
    import jax

    return replace(
        numpy_like(jax.numpy, jax.scipy.special.erf, jax.numpy.asarray),
        softmax=jax.nn.softmax,
        log_softmax=jax.nn.log_softmax,
        gelu=lambda x: jax.nn.gelu(x, approximate=False),
        byte_matmul=lambda a, b: jax.numpy.matmul(a, b, preferred_element_type="int32"),
    )


def torch_functions() -> Functions:
    import torch
    from torch.nn import functional

    return Functions(
        constant=torch.from_numpy,
        sum=lambda x, axes, keep: x.sum(tuple(axes), keepdim=keep),
        mean=lambda x, axes, keep: x.mean(tuple(axes), keepdim=keep),
        sqrt=torch.sqrt,
        transpose=lambda x, order: x.permute(order),
        softmax=lambda x: x.softmax(-1),
        log_softmax=lambda x: x.log_softmax(-1),
        layer_norm=lambda x, scale, bias: functional.layer_norm(x, x.shape[-1:], scale, bias, EPSILON),
        gelu=functional.gelu,
        max_pool_2x2=lambda x: functional.max_pool2d(x, 2),
        byte_matmul=lambda a, b: a @ b if a.is_floating_point() else torch._int_mm(a, b),
    )
