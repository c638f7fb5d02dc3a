"""Weights that are parameters are prepared in `transform_params`, and then run as constants do."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op as R

import apollo_tvm
from tests.helpers import assert_close, normal, relax_module

LIFT = relax.transform.LiftTransformParams


def with_weights(body, x, *weights):
    module = relax_module(lambda _, *given: body(*given), x, *weights)
    module["main"] = module["main"].with_attr("num_input", 1)
    return module


def machine(module, **options):
    lowered = apollo_tvm.pipeline(measure=False, **options)(module)
    built = tvm.compile(lowered, "llvm", relax_pipeline=None)
    return relax.VirtualMachine(built, tvm.cpu()), apollo_tvm.Plan.of(lowered)


def tensors(*arrays):
    return list(map(tvm.runtime.tensor, arrays))


def forms(plan):
    return [kernel.form for kernel in plan.kernels if kernel.function == "main"]


def convolutions(x, w, depthwise, up, gamma, beta, mean, variance):
    y = R.nn.batch_norm(R.nn.conv2d(x, w, padding=1), gamma, beta, mean, variance, 1, training=False)[0]
    y = R.nn.conv2d(R.nn.relu(y), depthwise, padding=1, groups=32)
    return R.nn.conv2d_transpose(y, up, strides=2)


def tied(ids, table, bias):
    return R.linear(R.nn.gelu(R.take(table, ids, 0)), table, bias)


def decoded(x, levels, scales):
    return R.matmul(x, R.astype(R.builtin.stop_lift_params(levels), "float32") * scales)


FILTERS = [normal(32, 32, 3, 3), normal(32, 1, 3, 3), normal(32, 5, 3, 3)]
NORM = [normal(32, seed=n) ** 2 + 0.5 for n in range(4)]
CASES = {
    "convolutions": (convolutions, [normal(1, 32, 12, 13), *FILTERS, *NORM], None),
    "tied": (tied, [np.array([3, 0, 69]), normal(70, 64), normal(70)], None),
    "bytes": (decoded, [normal(2, 96), (normal(96, 50) * 30).astype("int8"), normal(50)], None),
    **{kind: (R.linear, [normal(3, 96), normal(190, 96)], kind) for kind in ("float16", "int8", "int4")},
}


@pytest.mark.parametrize("case", CASES)
def test_they_get_the_kernels_and_results_of_constants(case):
    body, (x, *weights), kind = CASES[case]
    lifted, plan = machine(LIFT()(with_weights(body, x, *weights)), weights=kind)
    prepared = lifted["main_transform_params"](tensors(*weights))
    got = lifted["main"](*tensors(x), *prepared).numpy()
    bound = with_weights(lambda x: body(x, *map(relax.const, weights)), x)
    bound = relax.transform.LiftTransformParams()(bound)
    constants, wanted = machine(bound, weights=kind)
    assert_close(got, constants["main"](*tensors(x)).numpy())
    assert forms(plan) == forms(wanted) and not plan.notes and not plan.fallbacks
    if kind is None:
        stock = relax.VirtualMachine(
            tvm.compile(relax.transform.DecomposeOpsForInference()(bound), "llvm"), tvm.cpu()
        )
        assert_close(got, stock["main"](*tensors(x)).numpy())
    else:
        assert sum(each.numpy().nbytes for each in prepared) < 0.7 * weights[0].nbytes


def test_functions_share_one_bundle_with_a_weight_of_open_size():
    rows, length = (tvm.tirx.Var(name, "int64") for name in ("rows", "length"))
    body, w, extra = lambda x, w, extra: R.linear(x, w) + R.sum(extra), normal(64, 80), normal(7)
    module = with_weights(body, (rows, 80), w, (length,))
    step = with_weights(body, (1, 80), w, (length,))["main"]
    module["step"] = step.with_attr("global_symbol", "step")
    module = LIFT(shared_transform=True)(module)
    transform, module = module["transform_params"], relax.transform.BundleModelParams()(module)
    module["transform_params"] = transform
    built, _ = machine(module)
    prepared = built["transform_params"](tensors(w, extra))
    assert [each.shape for each in prepared if np.prod(each.shape) > 99] == [(w.size,)]
    for name, x in (("main", normal(9, 80)), ("step", normal(1, 80))):
        assert_close(built[name](*tensors(x), prepared).numpy(), x @ w.T + extra.sum())
    profile = apollo_tvm.explain(module, profile=True, measure=False).to_json()
    assert '"function": "step"' in profile


def test_without_a_transform_the_plan_says_how_to_get_one():
    module = with_weights(R.linear, normal(3, 96), normal(50, 96))
    with pytest.warns(UserWarning, match="cannot narrow"):
        (note,) = machine(module, weights="int8")[1].notes
    assert "LiftTransformParams" in note and note in str(apollo_tvm.explain(module))


def test_weights_that_were_not_prepared_are_refused():
    x, w = normal(4, 3), normal(3)
    module = LIFT()(with_weights(lambda x, w: x * (R.builtin.stop_lift_params(w) * relax.const(2.0)), x, w))
    built, _ = machine(module)
    assert_close(built["main"](*tensors(x), *built["main_transform_params"](tensors(w))).numpy(), 2 * x * w)
    with pytest.raises(tvm.error.InternalError, match="main expects 3 arguments"):
        built["main"](*tensors(x, w))


@pytest.mark.parametrize(("kind", "value"), [("float16", 7e4), ("int8", np.inf), ("int4", np.nan)])
def test_a_weight_that_the_narrow_type_cannot_hold_is_refused(kind, value):
    x, w = normal(3, 96), normal(50, 96)
    built, _ = machine(LIFT()(with_weights(R.linear, x, w)), weights=kind)
    w[7, 11] = value
    with pytest.raises(apollo_tvm.InputError, match=f"{kind}.* cannot hold a weight"):
        built["main_transform_params"](tensors(w))


def test_a_table_that_the_transform_works_out_is_not_narrowed():
    def rotated(x, w):
        angles = R.reshape(R.arange(0, 96 * 50, 1, "float32"), [96, 50])
        return R.matmul(x * w, R.cos(angles))

    x, w = normal(3, 96), normal(96)
    built, _ = machine(LIFT()(with_weights(rotated, x, w)), weights="int4")
    got = built["main"](*tensors(x), *built["main_transform_params"](tensors(w))).numpy()
    assert_close(got, x * w @ np.cos(np.arange(96 * 50.0).reshape(96, 50)))
