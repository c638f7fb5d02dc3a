"""A product that is written in TE gets the rewrites that an operator gets."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, te, topi

import apollo_tvm
from relay_passes.bindings import module_bindings, op_name
from relay_passes.prepare.raising import RaiseProducts
from tests.helpers import assert_close, normal, run_stock


def module_of(write, x, shape=None):
    builder, parameter = (
        relax.BlockBuilder(),
        relax.Var("x", relax.TensorType(shape or x.shape, str(x.dtype))),
    )
    with builder.function("main", [parameter]):
        builder.emit_func_output(write(builder.emit_te, parameter))
    return builder.get()


def checked_model(write, x, shape=None):
    module = module_of(write, x, shape)
    model = apollo_tvm.compile(module)
    assert_close(model(x), run_stock(module, x), 1e-4)
    return model


def operators(model):
    return [operator.op for kernel in model.plan.kernels for operator in kernel.operators]


def dense(x, w):
    k = te.reduce_axis((0, w.shape[1]))
    return te.compute((x.shape[0], w.shape[0]), lambda i, j: te.sum(x[i, k] * w[j, k], k))


def scaled(y, s):
    return te.compute(y.shape, lambda *i: y(*i) * s[i[1]] + 1)


def dequantized(x):
    return te.compute(x.shape, lambda *i: (x(*i).astype("float32") - 3) * 0.25)


def random_bytes(dtype, *shape):
    return np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("rows", [1, 7, te.var("n", "int64")])
def test_a_scale_is_folded_into_the_weight(rows):
    def write(emit, x):
        return emit(scaled, emit(dense, x, relax.const(normal(24, 40))), relax.const(normal(24)))

    x = normal(rows if isinstance(rows, int) else 5, 40)
    assert operators(checked_model(write, x, (rows, 40))) == ["matmul", "add"]


def test_a_product_that_dequantizes_its_own_operands_sums_integers():
    def product(x, w, s):
        k = te.reduce_axis((0, 64))
        return te.compute(
            (9, 32),
            lambda i, j: te.sum((x[i, k].astype("float32") - 3) * 0.5 * w[j, k].astype("float32") * s[j], k),
        )

    def write(emit, x):
        return emit(product, x, relax.const(random_bytes("int8", 32, 64)), relax.const(normal(32)))

    assert sums_integers(checked_model(write, random_bytes("uint8", 9, 64)))


def sums_integers(model):
    return any("int32" in stage.mdh for kernel in model.plan.kernels for stage in kernel.stages)


def test_a_padded_convolution_of_dequantized_tensors_sums_integers():
    def write(emit, x):
        weight = emit(dequantized, relax.const(random_bytes("int8", 16, 8, 3, 3)))
        return emit(topi.nn.conv2d_nchw, emit(dequantized, x), weight, 2, 1, 1)

    assert sums_integers(checked_model(write, random_bytes("uint8", 1, 8, 9, 9)))


def test_a_large_convolution_gets_winograd_and_its_scale():
    def write(emit, x):
        y = emit(topi.nn.conv2d_nchw, x, relax.const(normal(32, 32, 3, 3) / 16), 1, 1, 1)
        return emit(scaled, y, relax.const(normal(32)))

    found = operators(checked_model(write, normal(1, 32, 12, 12)))
    assert "differences" in found and "multiply" not in found


@settings(max_examples=60)
@given(st.data())
def test_raising_changes_no_result_whatever_the_indices_are(data):
    """Most of these are a convolution but for one detail."""
    draw = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    batch, channels, taps, stride, dilation = draw(1, 2), draw(1, 3), draw(1, 3), draw(1, 2), draw(1, 2)
    before, after, fill, last, crop = (
        draw(0, 2),
        draw(0, 1),
        draw(0.0, 0.0, 1.0),
        draw(False, True),
        draw(0, 0, 1),
    )
    oddity = draw(None, None, None, "flipped", "shifted", "first sample", "same taps", "same place")
    length = (12 + before + after - (taps - 1) * dilation - 1) // stride + 1 - max(crop, oddity == "shifted")

    def order(n, c, at):
        return (n, at, c) if last else (n, c, at)

    def convolution(x, w):
        image = topi.nn.pad(x, order(0, 0, before), order(0, 0, after), fill)
        c, t = te.reduce_axis((0, channels)), te.reduce_axis((0, taps))

        def element(*i):
            n, k, at = order(*i)
            tap = taps - 1 - t if oddity == "flipped" else t
            place = at * stride * (oddity != "same place") + tap * dilation + (oddity == "shifted")
            pixel = image(*order(n * (oddity != "first sample"), c, place))
            return te.sum(pixel * w[t * (oddity != "same taps"), k, c], [c, t])

        return te.compute(order(batch, 4, length), element)

    x = normal(*order(batch, channels, 12))
    module = module_of(lambda emit, x: emit(convolution, x, relax.const(normal(taps, 4, channels))), x)
    raised = RaiseProducts()(module)
    if oddity is None and not crop and channels * taps > 1:
        assert {"nn.conv1d", "matmul"} & {op_name(each.value) for each in module_bindings(raised)}
    assert_close(run_stock(raised, x), run_stock(module, x))
