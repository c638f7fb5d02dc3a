"""Compound operators give their textbook values."""

import math

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

from tests.helpers import assert_close, normal, run_relax

SHAPE = (2, 6, 5, 7)
C, W = normal(6).astype(float), normal(5, 7).astype(float)


def const(array):
    return relax.const(array.astype(np.float32))


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def softmax(x, axis=-1):
    return np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))


def attention(x, mask=0):
    q = x.transpose(0, 2, 1, 3)
    return (softmax(q @ q.swapaxes(2, 3) / math.sqrt(7) + mask) @ q).transpose(0, 2, 1, 3)


CHANNEL = C[:, None, None]
COMPOUNDS = {
    "softmax": (lambda x: R.nn.softmax(x, 1), lambda x: softmax(x, 1)),
    "log_softmax": (R.nn.log_softmax, lambda x: np.log(softmax(x))),
    "layer_norm": (
        lambda x: R.nn.layer_norm(x, const(W), const(W), [-2, -1]),
        lambda x: standard(x, (2, 3)) * W + W,
    ),
    "rms_norm": (
        lambda x: R.nn.rms_norm(x, const(C), [1]),
        lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * CHANNEL,
    ),
    "group_norm": (
        lambda x: R.nn.group_norm(x, const(C), const(C), 3, 1, [2, 3]),
        lambda x: standard(x.reshape(2, 3, -1), 2).reshape(SHAPE) * CHANNEL + CHANNEL,
    ),
    "instance_norm": (
        lambda x: R.nn.instance_norm(x, const(C), const(C), 1, [2, 3]),
        lambda x: standard(x, (2, 3)) * CHANNEL + CHANNEL,
    ),
    "batch_norm": (
        lambda x: R.nn.batch_norm(x, const(C), const(C), const(C), const(C * C), 1, training=False)[0],
        lambda x: (x - CHANNEL) / np.sqrt(CHANNEL**2 + 1e-5) * CHANNEL + CHANNEL,
    ),
    "batch_norm_in_training": (
        lambda x: R.nn.batch_norm(x, const(C), const(C), const(C), const(C * C), 1, training=True)[0],
        lambda x: standard(x, (0, 2, 3)) * CHANNEL + CHANNEL,
    ),
    "gelu": (R.nn.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2),
    "gelu_tanh": (
        R.nn.gelu_tanh,
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    ),
    "silu": (R.nn.silu, lambda x: x / (1 + np.exp(-x))),
    "mean": (lambda x: R.mean(x, [0, 2]), lambda x: x.mean((0, 2))),
    "variance": (R.variance, np.var),
    "std": (lambda x: R.std(x, [3], keepdims=True), lambda x: x.std(3, keepdims=True)),
    "argmin": (lambda x: R.argmin(x, 2), lambda x: x.argmin(2)),
    "attention": (lambda x: R.nn.attention(x, x, x), attention),
    "causal_attention": (
        lambda x: R.nn.attention(x, x, x, scale=tirx.FloatImm("float32", 7**-0.5), causal_mask="TopLeft"),
        lambda x: attention(x, np.triu(np.full((6, 6), -np.inf), 1)),
    ),
}


@pytest.mark.parametrize("name", COMPOUNDS)
def test_compound_matches_float64_with_no_fallback(name):
    x, (operator, reference) = normal(*SHAPE), COMPOUNDS[name]
    got, plan = run_relax(lambda _, x: operator(x), x)
    assert_close(got, reference(x.astype(float)))
    assert not plan.fallbacks


def test_half_precision_is_widened_inside_a_compound():
    x = normal(3, 4000, dtype=np.float16) * np.float16(100)
    got, _ = run_relax(lambda _, x: R.variance(x, [1]), x)
    assert got.dtype == np.float16
    assert_close(got, x.astype(float).var(1), 1e-3)


def test_argmax_finds_the_first_nan():
    x = np.array([[1, np.nan, 5, np.nan], [-np.inf] * 4], np.float32)
    assert run_relax(lambda _, x: R.argmax(x, 1), x)[0].tolist() == [1, 0]
