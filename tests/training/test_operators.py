"""The operators of forward, backward and optimizer graphs, against eager PyTorch in float64."""

import math

import pytest

from tests.frontend.torch_helpers import random, torch

F, aten = torch.nn.functional, torch.ops.aten
leaves = torch.utils._pytree.tree_leaves
MATRIX, CUBE, IMAGE, VOLUME = random(6, 5), random(3, 4, 5), random(2, 4, 7, 6), random(1, 2, 4, 5, 6)
CLASSES, IDS = torch.tensor([4, 0, -100, 2, 2, 1]), torch.tensor([[2, 0, 2], [1, 1, 2]])
SEEN = torch.ones(7, 5, dtype=torch.bool).tril(-1)  # its first row hides every key
attention = F.scaled_dot_product_attention


def batch_norms(x, weight, running):
    mean, variance = running.detach().clone(), running.detach().square()
    return [
        *(F.batch_norm(x, mean, variance, weight, -weight, True, 0.3), mean, variance),
        F.batch_norm(x[:, :, 0], None, None, training=True),
        F.batch_norm(x, running.detach(), running.detach().exp(), weight),
    ]


def heads_last_attention(x, k, seen):
    """The view is allowed only with the strides that torch's own result has."""
    q = x.transpose(1, 2).contiguous().transpose(1, 2)
    return attention(q, k, -k, seen).transpose(1, 2).view(x.shape[0], x.shape[2], -1)


CASES = {
    "activations": (
        lambda x, y: [
            *(x.relu(), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.leaky_relu(x, 0.1), x.tanh()),
            *(x.sigmoid(), F.softplus(x), F.mish(x), F.elu(x), F.hardswish(x), F.relu6(x), F.glu(x, 0)),
            *(x**3, x.abs().rsqrt(), x.clamp(-1, 2), x.maximum(y), x.atan2(y), x.masked_fill(y > 0, 2)),
            *(x.lerp(y, 0.1), x.lerp(y, 0.9), x.lerp(y, y), x.addcmul(x, y, value=2), x.addcdiv(x, y.exp())),
            torch.ops.prims.convert_element_type(y.detach(), torch.int32),
        ],
        MATRIX * 3,
        random(5),
    ),
    "shapes": (
        lambda x: [
            *(x[0].t(), x.transpose(0, 2), *x.unbind(1), *x.split(2, -1), x[1:, -1], x[..., 1::2], x.tril()),
            *(torch.cat([x, -x], 1), torch.stack([x, -x]), F.pad(x, (2, -1, 0, 1)), x[:1].expand(2, -1, -1)),
            *(x.sum(), x.mean((0, 2)), x.amax(1), x.max(2).values, x.norm(), x.logsumexp(0)),
            *(*torch.var_mean(x, 1), x.std(), x.sum().softmax(0), x * torch.tensor([1.0, 2, 3, 4, 5])),
        ],
        CUBE,
    ),
    "norms": (
        lambda x, w: [
            *(F.layer_norm(x.transpose(1, 3), (4,), w, -w), F.layer_norm(x, (7, 6)), F.rms_norm(x, (6,))),
            *(F.group_norm(x, 2, w, -w), x.softmax(1), x.log_softmax(-1), aten._safe_softmax(x, 2)),
        ],
        IMAGE,
        random(4),
    ),
    "batch_norm": (batch_norms, IMAGE, random(4), random(4, seed=1)),
    "losses": (
        lambda x, classes, w, y: [
            F.cross_entropy(x, classes),
            F.cross_entropy(x, classes, w.detach().exp(), label_smoothing=0.1),
            F.cross_entropy(x.T[None], classes[None].abs() % 5, ignore_index=2, reduction="none"),
            F.nll_loss(x[0], classes[0], reduction="sum"),
            F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach().exp()),
            F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()),
            *(
                F.mse_loss(x, y),
                F.l1_loss(x, y),
                F.huber_loss(x, y),
                F.smooth_l1_loss(x, y, reduction="none"),
            ),
        ],
        MATRIX,
        CLASSES,
        random(5),
        random(6, 5, seed=1),
    ),
    "indexing": (
        lambda x, i: [
            *(F.embedding(i, x[0]), F.embedding(i, x[1], padding_idx=1, scale_grad_by_freq=True)),
            *(x[i - 2], x[:, i, i - 1], x[i, :, i[0]], x.index_select(2, i[0]), x[0].gather(1, i)),
            *(x.index_add(1, i[1], x[:, 1:], alpha=2), x[0, :2].scatter(1, i[:, :1], 3.0)),
        ],
        CUBE,
        IDS,
    ),
    "pooling": (
        lambda x, v: [
            *(F.max_pool2d(x, 2), *F.max_pool2d(x.round() + (x - x.detach()), 3, 2, 1, 1, True, True)),
            *(F.max_pool1d(x[0], 2, 1, dilation=2), F.max_pool3d(v, 2), F.avg_pool3d(v, 2, (1, 2, 3))),
            *(F.avg_pool2d(x, 4, 2, 1, True, padded) for padded in (False, True)),
            *(F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_avg_pool3d(v, (2, 7, 3))),
            F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1),
        ],
        IMAGE,
        VOLUME,
    ),
    "resizing": (
        lambda x: [
            F.interpolate(x, (10, 4)),
            F.interpolate(x, None, 2, "bilinear"),
            F.interpolate(x, None, 3),
        ],
        IMAGE,
    ),
    "attention": (
        lambda q, k, seen: [
            heads_last_attention(q, k, seen),
            attention(q, k[:, :2], k[:, 2:], is_causal=True, scale=0.2, enable_gqa=True),
        ],
        IMAGE,
        random(2, 4, 5, 6),
        SEEN,
    ),
    "contractions": (
        lambda x, w: [F.conv2d(x, w, w[:, 0, 0, 0], padding=1), F.linear(x[..., :3], w[0, 0], w[0, 0, 0])],
        IMAGE,
        random(2, 4, 3, 3),
    ),
}


def compiled(function, plans, **options):
    torch._dynamo.reset()
    settings = {"library": "never", "on_plan": plans.append}
    return torch.compile(function, backend="apollo", fullgraph=True, options=settings, **options)


def assert_no_fallbacks(plans):
    assert plans
    assert [kernel.name for plan in plans for kernel in plan.fallbacks] == []


def results_and_gradients(function, tensors, dtype):
    tensors = [x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in tensors]
    results = leaves(function(*tensors))
    roots = [y for y in results if y.requires_grad]
    seeds = [random(*y.shape, seed=n).bfloat16().to(y.dtype) for n, y in enumerate(roots)]
    torch.autograd.backward(roots, seeds)
    return [*results, *(x.grad for x in tensors if x.grad is not None)]


def assert_close(found, wanted, tolerance=3e-5):
    for number, (got, want) in enumerate(zip(found, wanted, strict=True)):
        allowed = tolerance * want.is_floating_point()
        torch.testing.assert_close(
            *(got.double(), want.double()),
            rtol=allowed,
            atol=allowed,
            equal_nan=True,
            msg=lambda message, n=number: f"result {n}: {message}",
        )


def assert_trains_as_eager(function, *tensors, dtype=torch.float32, tolerance=3e-5, **options):
    plans = []
    found = results_and_gradients(compiled(function, plans, **options), tensors, dtype)
    assert_close(found, results_and_gradients(function, tensors, torch.float64), tolerance)
    assert_no_fallbacks(plans)


def traced_operators(function, *tensors):
    """The names in the forward and backward graphs, which are not compiled."""
    from functorch.compile import aot_function, make_boxed_func

    from apollo_tvm.frontend.torch.graph import operator_name
    from apollo_tvm.torch_backend.decompositions import decompositions
    from apollo_tvm.torch_backend.random import SEEDED

    names = set()

    def record(module, examples):
        names.update(operator_name(node.target) for node in module.graph.nodes)
        return make_boxed_func(module)

    traced = aot_function(function, record, decompositions=decompositions() | SEEDED)
    results_and_gradients(traced, tensors, torch.float32)
    return names


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_eager_without_fallbacks(name):
    assert_trains_as_eager(*CASES[name])


def test_losses_norms_and_pooling_take_symbolic_sizes():
    def function(x, w, classes):
        normal = F.batch_norm(x, w.detach() + 1, w.detach().exp(), w, None, True)
        pooled = F.max_pool2d(normal, 2, ceil_mode=True).sum((2, 3))
        return F.cross_entropy(pooled, classes) + F.mse_loss(x, normal)

    assert_trains_as_eager(function, IMAGE, random(4), torch.tensor([3, 0]), dynamic=True)


def test_a_large_mean_cancels_nothing():
    def function(x, w):
        return batch_norms(x, w, w)[0], F.group_norm(x, 2, w)

    assert_trains_as_eager(function, IMAGE + 1000, random(4), tolerance=2e-3)


def test_half_types_are_summed_in_float32():
    def function(x, table, ids):
        return F.embedding(ids, table).sum(), F.cross_entropy(x, ids[:6])

    many = torch.arange(3000) % 3  # a running sum of ones in bfloat16 would stop at 256
    tensors = MATRIX.bfloat16(), MATRIX[:3].bfloat16(), many
    assert_trains_as_eager(function, *tensors, dtype=torch.bfloat16, tolerance=2e-2)


def test_max_pooling_picks_torchs_position_among_nans_and_infinities():
    x = torch.tensor([[[1, math.nan, -math.inf, -math.inf], [math.nan, 2, -math.inf, -math.inf]]])
    assert_trains_as_eager(lambda x: F.max_pool2d(x, 2, 1, 1, return_indices=True), x)


def test_the_gradient_of_upsampling_by_whole_factors_is_one_sum():
    plans = []
    results_and_gradients(compiled(lambda x: F.interpolate(x, scale_factor=2), plans), [IMAGE], torch.float32)
    assert [len(plan.kernels) for plan in plans] == [1, 1]
    assert "sum" in [each.op for each in plans[1].kernels[0].operators]


def test_attention_keeps_no_scores_for_the_backward_pass():
    x, saved = random(1, 2, 32, 4).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept.numel()), lambda _: None):
        compiled(lambda x: attention(x, x, x, is_causal=True), [])(x)
    assert 0 < max(saved) <= x.numel()


def dropouts(x):
    path = x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.75) / 0.75
    return F.dropout(x, 0.25), F.dropout2d(x, 0.25), x * path, x * (torch.rand(x.shape) < 0.75) / 0.75


def test_dropout_keeps_its_share_and_uses_one_mask_both_ways():
    plans, x = [], (random(2000, 2, 2, 2).abs() + 1).requires_grad_()
    results = compiled(dropouts, plans)(x)
    for y in results:
        kept = y != 0
        assert kept.float().mean().item() == pytest.approx(0.75, abs=0.06)  # six standard deviations
        torch.testing.assert_close(y, x * kept / 0.75)
    sum(results).sum().backward()
    torch.testing.assert_close(x.grad, sum(y != 0 for y in results) / 0.75)
    assert_no_fallbacks(plans)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.cross_entropy(x[:1], i), (-1, 5)),
        (lambda x, i: x.index_add(0, i, x[:1]), (-1, 6)),
        (lambda x, i: x.index_put((i * 0, i), x[0, :1], accumulate=True), (-6, 5)),
        (lambda x, i: x[:1].scatter(1, i[None], 1.0), (-1, 5)),
    ],
)
def test_an_index_that_torch_refuses_is_refused(function, bad):
    model, good = compiled(function, []), torch.tensor([4])
    torch.testing.assert_close(model(MATRIX, good), function(MATRIX, good))
    for index in bad:
        with pytest.raises(IndexError, match="index"):
            model(MATRIX, torch.tensor([index]))


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {},
    "Adagrad": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
}


@pytest.mark.parametrize(("name", "foreach"), [*((name, True) for name in OPTIMIZERS), ("AdamW", False)])
def test_optimizers_step_as_in_eager(name, foreach):
    def trained(dtype, wrap):
        weights = [x.to(dtype, copy=True).requires_grad_() for x in (MATRIX, random())]
        optimizer = getattr(torch.optim, name)(weights, lr=0.1, foreach=foreach, **OPTIMIZERS[name])

        def step():
            torch.nn.utils.clip_grad_norm_(weights, 2.0, foreach=foreach)
            optimizer.step()

        for number, run in enumerate([step, *[wrap(step)] * 2]):
            for weight in weights:
                weight.grad = random(*weight.shape, seed=number).to(dtype)
            run()
        return weights

    plans, wanted = [], trained(torch.float64, lambda step: step)
    torch._dynamo.reset()
    options = {"library": "never", "on_plan": plans.append}
    assert_close(trained(torch.float32, torch.compile(backend="apollo", options=options)), wanted)
    assert_no_fallbacks(plans)


def test_every_rule_for_lists_of_tensors_matches_torchs_operator():
    from apollo_tvm.torch_backend.decompositions.foreach import FOREACH

    def example(number, argument):
        tensors = [random(3, seed=number), random(2, 2, seed=number)]
        single = torch.tensor([0.5, 3.0]) if argument.name == "scalars" else torch.tensor(0.7)
        kinds = {"List[Tensor]": tensors, "List[number]": [0.3, 2], "number": 3, "Tensor": single}
        return kinds.get(str(argument.type), argument.default_value)

    for operator, rule in FOREACH.items():
        schema = list(enumerate(operator._schema.arguments))
        args = [example(n, each) for n, each in schema if not each.kwarg_only]
        kwargs = {each.name: example(n, each) for n, each in schema if each.kwarg_only}
        found, wanted = rule(*args, **kwargs), operator(*args, **kwargs)
        torch.testing.assert_close(found, wanted, equal_nan=True, msg=str(operator))


def operators_with_cases():
    """For the check, among the front end's tests, that every converter has a case."""
    return set().union(*(traced_operators(*case) for case in [*CASES.values(), (dropouts, IMAGE)]))
