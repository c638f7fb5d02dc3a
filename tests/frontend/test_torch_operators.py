"""Every accepted ATen operator, against PyTorch."""

import math
from functools import cache

import pytest

import apollo_tvm
from tests.frontend.torch_helpers import Function, assert_as_torch, random, torch

F, aten = torch.nn.functional, torch.ops.aten
EDGES = torch.tensor(
    [0, -0.0, 1e-9, -1e-9, 0.5, -0.5, 1, -1, 1.5, 2.5, -7, 30, math.inf, -math.inf, math.nan]
)
WHOLE, DIVISORS = torch.tensor([7, -7, 7, -7, 0, 6, 300]), torch.tensor([2, 2, -2, -2, 3, 3, 5])
FLAGS = torch.tensor([True, False, True, False]), torch.tensor([True, True, False, False])
CUBE, IMAGE, VOLUME = random(3, 4, 5), random(2, 4, 7, 9), random(1, 2, 4, 5, 6)
UNARY = (
    "exp log sqrt rsqrt sigmoid tanh erf sin cos tan asin acos atan sinh cosh asinh acosh atanh abs floor "
    "ceil trunc round neg reciprocal relu expm1 log1p log2 log10 sign isnan isinf isfinite logical_not"
)
COMPARISONS = torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge
ARITHMETIC = aten.add, aten.sub, aten.mul, aten.div, aten.fmod, aten.remainder
BITWISE = aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor
MODES = [{"rounding_mode": mode} for mode in ("floor", "trunc")]


def assigned(x, where, value):
    x = x.clone()
    x[where] = value
    return x


CASES = {
    "unary": (lambda x: [getattr(torch, name)(x) for name in UNARY.split()], EDGES),
    "activations": (
        lambda x: [
            *(F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.relu6(x), F.leaky_relu(x, 0.2)),
            *(F.elu(x, 0.7), F.selu(x), F.softplus(x), F.hardswish(x), F.mish(x), F.logsigmoid(x), F.glu(x)),
        ],
        random(4, 30) * 4,
    ),
    "edges": (
        lambda x, y: [
            *(x.clamp(-1, 2), x.clamp(min=y), x.clamp(max=0), x.maximum(y), x.minimum(y), x * 0, x != x),
            *(x**2, x**0.5, x**-1.5, 2**x, x.nan_to_num(), x.masked_fill(y > 0, -math.inf)),
        ],
        EDGES,
        EDGES.flip(0),
    ),
    "float_arithmetic": (
        lambda a, b: [
            *(f(a, other) for f in ARITHMETIC for other in (b, 0.3)),
            *(f(a, 2) for f in (aten.add.Scalar, aten.sub.Scalar, aten.mul.Scalar, aten.div.Scalar)),
            *(torch.div(a, b, **mode) for mode in MODES),
            *(a.add(b, alpha=2), 1 - a, a // 0.1, a.abs() ** b, aten.div.Scalar_mode(a, 2, **MODES[0])),
        ],
        WHOLE.float(),
        DIVISORS * 0.7,
    ),
    "integer_arithmetic": (
        lambda a, b: [
            *(f(a, other) for f in (*ARITHMETIC, *BITWISE) for other in (b, -3)),
            *(torch.div(a, b, **mode) for mode in MODES),
            *(a**5, ~a, a.abs(), a.sign(), a.floor(), a.relu()),
        ],
        WHOLE,
        DIVISORS,
    ),
    "promotion": (
        lambda a, b, x: [
            *(f(a, other) for f in COMPARISONS for other in (x, 6.5)),
            *(a * 0.5, a.int() + b[0], a.to(torch.uint8) - b.to(torch.int8), x.half() * x[0], x.double() + x),
            *(a.abs().sqrt(), torch.where(a > 0, a, x), torch.cat([a, x]), x.long(), x.bool(), a.int().sum()),
            *(x.to(torch.int8), x.half() > 0.1, a.clamp(min=0.5)),
        ],
        WHOLE,
        DIVISORS,
        torch.tensor([0.1, -7, 7.5, -0.4, 0, 6, 300]),
    ),
    "bools": (
        lambda p, q: [
            *(p + q, p * q, p & q, p | q, p ^ q, ~p, p > q, p == q, p.sum(), p.any(), p.all(0), p.any((0,))),
            *(p.logical_and(q), p.logical_or(q), p.logical_xor(q), p.cumsum(0), p.maximum(q)),
        ],
        *FLAGS,
    ),
    "views": (
        lambda x: [
            *(x.reshape(6, -1), x.permute(2, 0, -2).flatten(), x[None, :, :1].squeeze(), x[:, :1].squeeze(1)),
            *(x[:, -3:9, ::2], x[-9:-1], x[2:1], x[:, -1], *x.split([1, 3], 1), *x.unbind(0), x.flip(0, -1)),
            *(x[:1].expand(2, 2, -1, -1), x.repeat(2, 1, 2, 1), torch.stack([x, -x], 2), x.roll(2, 1)),
            *(x.tril(), x.unfold(2, 3, 2), x.detach(), x[...], F.pixel_shuffle(x[..., None], 2)),
        ],
        CUBE,
    ),
    "assignment": (
        lambda x: [
            assigned(x, (slice(None), slice(1, 3)), 5),
            assigned(x, (..., slice(1, None, 2)), x[..., :2]),
            assigned(x, 1, x[0, 0]),
            assigned(x, x > 0, 2),
            assigned(x, (slice(None), x[0, :, 0] > 0), -1),
        ],
        CUBE,
    ),
    "indexing": (
        lambda x, i: [
            *(x[i], x[:, i - 3], x[i, i[0]], x[i, :, i], x[:, i, i], x.index_select(2, i[0])),
            *(F.embedding(i, x[0]), x[0].gather(1, i)),
        ],
        CUBE,
        torch.tensor([[2, 0, 1], [1, 1, 0]]),
    ),
    "large_constants": (
        lambda x: [
            x + torch.arange(3, 140003, 2),
            x + torch.arange(0.5, 35000.5, 0.5),
            x + torch.full((70000,), 2.5),
            torch.ones_like(x, dtype=torch.int32),
            torch.empty(70000).copy_(x),
            torch.empty_like(x).copy_(x),
            torch.empty_strided((70000,), (1,)).copy_(x),
        ],
        random(70000),
    ),
    "padding": (
        lambda x: [
            *(F.pad(x, (2, 3, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")),
            F.pad(x, (-1, 2, 1, -2), value=-math.inf),
            aten.constant_pad_nd(x, (1, 1), 3),
        ],
        IMAGE,
    ),
    "reductions": (
        lambda x: [
            *(x.sum(), x.sum((0, -1), True), x.mean(), x.mean(1), x.prod(), x.prod(1), x.max(), x.min()),
            *(x.amax((0, 2)), x.amin(1, True), x.argmax(), x.argmin(1, True), *x.max(2), *x.min(0, True)),
            *(x.var(1), x.std((0, 1), correction=0), x.cumsum(1), x.logsumexp(1), x[0, 0, 0].sum(0)),
            *(torch.linalg.vector_norm(x, order, -1) for order in (0, 1, 2, 3, math.inf)),
        ],
        CUBE,
    ),
    "norms": (
        lambda x, w: [
            *(x.softmax(1), x.log_softmax(-1), F.layer_norm(x, (7, 9)), F.rms_norm(x, (9,)), F.normalize(x)),
            *torch.native_layer_norm(x.transpose(1, 3), (4,), w, -w, 1e-3),
            *(F.group_norm(x, 2, w, -w), F.instance_norm(x, weight=w), F.batch_norm(x, w, w * w + 1, w, -w)),
            F.batch_norm(x[:, :, 0, 0], w, w * w + 1),
        ],
        IMAGE,
        random(4),
    ),
    "matmuls": (
        lambda x, w: [
            *(x @ w, x @ w[:, 0], w[0] @ w.T, x[0].mm(w), x.bmm(x.mT), F.linear(x, w.T, w[0])),
            *(torch.addmm(w[0], x[0], w, beta=2, alpha=3), torch.einsum("abc,cd->dba", x, w)),
        ],
        CUBE,
        random(5, 6),
    ),
    "attention": (
        lambda q, k, mask: [
            F.scaled_dot_product_attention(q, k, -k, mask),
            F.scaled_dot_product_attention(q, k, -k, mask.float(), scale=0.2),
            F.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], is_causal=True, enable_gqa=True),
        ],
        IMAGE,
        random(2, 4, 5, 9),
        torch.ones(7, 5, dtype=torch.bool).tril(-1),  # its first row hides every key
    ),
    "convolutions": (
        lambda x, w, v: [
            F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), (1, 2), 2, groups=2),
            F.conv1d(x[:, :2, 0], w[:, :, 0], padding="same"),
            F.conv3d(v, w[:, :, None], stride=2),
            F.conv_transpose2d(x, w, w[0, :, 0, 0], 2, 1, 1),
            F.conv_transpose2d(x, w, None, (1, 2), dilation=2, groups=2),
            F.conv_transpose1d(x[:, :, 0], w[:, :, 0], stride=3),
        ],
        IMAGE,
        random(4, 2, 3, 3),
        VOLUME,
    ),
    "pooling": (
        lambda x, v: [
            *(F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True, padding=1), F.max_pool3d(v, 2)),
            *(F.max_pool1d(x[0], 2, 1, dilation=2), F.avg_pool1d(x[0], 3), F.avg_pool3d(v, 2)),
            *(F.avg_pool2d(x, 4, 2, 1, ceil, padded) for ceil in (False, True) for padded in (False, True)),
            *(F.max_pool2d(x[0], 2), F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_avg_pool3d(v, (2, 1, 3))),
        ],
        IMAGE,
        VOLUME,
    ),
    "resizing": (
        lambda x, v: [
            *(F.interpolate(x, (10, 4), mode=m) for m in ("nearest", "nearest-exact", "bilinear", "bicubic")),
            *(F.interpolate(x, None, 1.1, m) for m in ("nearest", "bilinear", "bicubic")),
            *(F.interpolate(y, None, 2, m) for y in (x[0], v) for m in ("nearest", "nearest-exact")),
            *(F.interpolate(x, (3, 12), mode=m, align_corners=True) for m in ("bilinear", "bicubic")),
            *(F.interpolate(x, (3, 12), mode=m, antialias=True) for m in ("bilinear", "bicubic")),
            F.adaptive_avg_pool1d(x[0], 4),
            *(F.interpolate(x[0], 5, mode="linear"), F.interpolate(v, (4, 7, 3), mode="trilinear")),
        ],
        IMAGE,
        VOLUME,
    ),
}


@cache
def exported(name):
    function, *tensors = CASES[name]
    return torch.export.export(Function(function), tuple(tensors))


@pytest.mark.parametrize("name", CASES)
def test_operators_match_torch_without_fallbacks(name):
    function, *tensors = CASES[name]
    model = apollo_tvm.compile(exported(name))
    assert_as_torch(model, function, *tensors)
    assert [kernel.name for kernel in model.plan.fallbacks] == []


def test_every_converter_has_a_case():
    from apollo_tvm.frontend.torch.graph import CONVERTERS, decompositions, operator_name
    from tests.training.test_operators import operators_with_cases

    graphs = (exported(name).run_decompositions(decompositions()).graph for name in CASES)
    used = {operator_name(node.target) for graph in graphs for node in graph.nodes}
    assert sorted(CONVERTERS.keys() - used - operators_with_cases()) == []
