"""Integer contractions are exact with every instruction, and narrow weights stay narrow."""

import re
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.lower.tied import gathering_from
from apollo_tvm.schedule.layout import TiledStage, TileGroup
from apollo_tvm.schedule.tiles import Cut
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cpu.dots import DOTS
from apollo_tvm.targets.cpu.schedule import body
from tests.frontend.test_onnx_quantized import MS, Given, graph_of
from tests.helpers import assert_close, machine, normal, on_x86, relax_module, tiny_tiles

PORTABLE = tuple(dot for dot in DOTS if dot.feature is None)


def extremes(dtype, *shape):
    """Half are the type's least or greatest, which a saturating instruction would get wrong."""
    random, limits = np.random.default_rng(shape), np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.where(
        random.random(shape) < 0.5, random.choice([limits.min, limits.max], shape), values
    ).astype(dtype)


def with_instruction(name):
    """Its layout and algebra, with plain arithmetic in place of the instruction that this CPU may lack."""
    if name == "native":
        return machine()
    row = next(dot for dot in DOTS if dot.name == name)
    return machine(dots=(replace(row, feature=None, lanes=None, intrinsic=None), *PORTABLE))


def centred(x, zero):
    return R.subtract(R.astype(x, "int32"), relax.const(zero, "int32"))


@settings(max_examples=24)
@given(
    instruction=st.sampled_from(["native", "native", "vpdpbusd", "sdot"]),
    rows=st.sampled_from([1, 5, 13, 70, None]),
    depth=st.sampled_from([1, 3, 8, 37, 64, 2100]),
    columns=st.sampled_from([2, 16, 29, 100]),
    types=st.tuples(*[st.sampled_from(["uint8", "int8"])] * 2),
    zeros=st.tuples(*[st.sampled_from([0, 0, 3, 127])] * 2),
    is_constant=st.sampled_from([True, True, False]),
    largest=st.sampled_from([64, 65, 255]),
)
def test_an_integer_matmul_is_exact(instruction, rows, depth, columns, types, zeros, is_constant, largest):
    a, b = extremes(types[0], rows or 19, depth), extremes(types[1], depth, columns)
    b = np.clip(b.astype(int), zeros[1] - largest, zeros[1] + largest).astype(b.dtype)
    variables = [
        relax.Var("a", relax.TensorType([rows or tirx.Var("m", "int64"), depth], types[0])),
        relax.Var("b", relax.TensorType(b.shape, types[1])),
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        right = relax.const(b) if is_constant else variables[1]
        builder.emit_func_output(R.matmul(centred(variables[0], zeros[0]), centred(right, zeros[1])))
    with with_instruction(instruction):
        model = apollo_tvm.compile(builder.get())
    np.testing.assert_array_equal(model(a, b), (a.astype(int) - zeros[0]) @ (b.astype(int) - zeros[1]))
    assert not model.plan.fallbacks
    assert depth == 1 or rows == 1 or any("contraction" in kernel.form for kernel in model.plan.kernels)


@pytest.mark.parametrize("instruction", ["native", "vpdpbusd"])
@pytest.mark.parametrize(
    ("channels", "groups", "zero"), [(3, 1, 7), (8, 1, 0), (20, 1, 200), (8, 8, 9), (12, 2, 1)]
)
def test_an_integer_convolution_is_exact(instruction, channels, groups, zero):
    x, w = extremes("uint8", 2, channels, 9, 7), extremes("int8", 24, channels // groups, 3, 3)
    module = relax_module(
        lambda _, x: R.nn.conv2d(centred(x, zero), centred(relax.const(w), 0), (2, 1), (1, 1), groups=groups),
        x,
    )
    with with_instruction(instruction):
        got = apollo_tvm.compile(module)(x)
    padded = np.pad(x.astype(int) - zero, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2]
    grouped = windows.reshape(2, groups, -1, *windows.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    np.testing.assert_array_equal(got, np.einsum("ngcpqrs,gkcrs->ngkpq", *grouped).reshape(got.shape))


@pytest.mark.parametrize(
    ("taps", "read", "image_zero", "filter_zero"),
    [
        ((7, 7), 8, np.uint8(114), 0),
        ((3,), 4, Given(np.uint8(9)), 0),
        ((2, 2, 3), 4, np.uint8(0), 0),
        ((5, 5), 5, np.uint8(114), 0),
        ((3, 3), 3, np.uint8(114), 100),
    ],
)
def test_a_first_filter_is_filled_up_to_whole_words(taps, read, image_zero, filter_zero):
    x, w = extremes("uint8", 2, 3, *[11] * len(taps)), extremes("int8", 20, 3, *taps)
    attributes = {"pads": [1] * len(taps) + [0] * len(taps), "strides": [2] * len(taps)}
    model, inputs = graph_of(("ConvInteger", [Given(x), w, image_zero, np.int8(filter_zero)], attributes))
    compiled, has_words = apollo_tvm.compile(model), target_of("cpu").activation_type(128) is not None
    np.testing.assert_array_equal(compiled(**inputs), ReferenceEvaluator(model).run(None, inputs)[0])
    spaces = [s.space for each in compiled.plan.kernels for s in each.stages if s.form == "contraction"]
    assert spaces[0].endswith(f"< {read if has_words else taps[-1]}")


@on_x86
def test_a_sum_is_quantized_again_with_one_fma_and_no_rounding_instruction():
    x, w, scale = extremes("uint8", 32, 16), extremes("int8", 16, 32), np.float32(0.02)
    model, _ = graph_of(
        ("DequantizeLinear", [Given(x), scale, np.uint8(3)], {}),
        ("DequantizeLinear", [w, np.linspace(0.1, 0.2, 32, dtype="float32")], {"axis": 1}),
        ("Gemm", [0, 1, normal(32)], {}),
        ("QuantizeLinear", [..., np.float32(0.7), np.uint8(120)], {}),
    )
    target = tvm.target.Target({"kind": "llvm", "mcpu": "znver4"})
    code = str(apollo_tvm.explain(model, target=target, code="asm"))
    assert "vfmadd" in code
    assert not re.search("vrndscale|vmulps|vcvttps2dq", code)


def dequantized(x, zero, scale):
    return R.astype(centred(x, zero), "float32") * relax.const(np.float32(scale))


@pytest.mark.parametrize("types", [("uint8", "uint8"), ("int8", "uint8")])
@pytest.mark.parametrize(("depth", "is_whole"), [(33, True), (40000, False), (None, False)])
def test_two_quantized_activations_multiply_as_integers_unless_the_sum_could_overflow(types, depth, is_whole):
    a, b = (
        np.full(shape, 127, t)
        for shape, t in zip([(9, depth or 40000), (depth or 40000, 20)], types, strict=True)
    )
    a[1:], b[:, 1:] = extremes(types[0], 8, len(b)), extremes(types[1], len(b), 19)
    scales, length = np.linspace(1, 2, 20, dtype="float32"), depth or tirx.Var("k", "int64")
    given = [relax.Var("a", relax.TensorType([9, length], types[0]))]
    given.append(relax.Var("b", relax.TensorType([length, 20], types[1])))
    builder = relax.BlockBuilder()
    with builder.function("main", given):
        builder.emit_func_output(
            R.matmul(dequantized(given[0], -128, 0.5), dequantized(given[1], -128, scales))
        )
    model = apollo_tvm.compile(builder.get())
    assert_close(model(a, b), (a + 128.0) @ (b + 128.0) * 0.5 * scales)
    sums_integers = any("md_hom((int32(" in s.mdh for each in model.plan.kernels for s in each.stages)
    assert sums_integers == (is_whole and target_of("cpu").multiplies_pairs)


def test_attention_with_quantized_queries_and_keys_is_still_a_stream():
    n, (q, k), v = tirx.Var("n", "int64"), extremes("uint8", 2, 150, 32), normal(150, 32)
    given = [
        relax.Var(name, relax.TensorType([n, 32], str(x.dtype)))
        for name, x in zip("qkv", (q, k, v), strict=True)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", given):
        scores = R.matmul(dequantized(given[0], 120, 0.01), R.permute_dims(dequantized(given[1], 130, 0.01)))
        builder.emit_func_output(R.matmul(R.nn.softmax(scores), given[2]))
    model, weights = apollo_tvm.compile(builder.get()), np.exp((q - 120.0) @ (k - 130.0).T * 1e-4)
    assert_close(model(q, k, v), weights / weights.sum(1, keepdims=True) @ v)
    assert any("stream" in each.name for each in model.plan.kernels)


def test_a_residual_is_read_from_the_bytes_that_a_product_reads_too():
    x, first, second = extremes("uint8", 8, 64), extremes("int8", 64, 64), extremes("int8", 64, 64)[::-1]

    def block(builder, x):
        levels = builder.emit(R.astype(R.matmul(centred(x, 3), centred(relax.const(first), 0)), "uint8"))
        hidden = builder.emit(R.astype(centred(levels, 5), "float32") * relax.const(0.5))
        return R.matmul(hidden, R.astype(relax.const(second.copy()), "float32")) + hidden

    model = apollo_tvm.compile(relax_module(block, x), layers=1)
    hidden = (((x.astype(int) - 3) @ first).astype("uint8") - 5.0) / 2
    assert_close(model(x), hidden @ second + hidden)
    assert [each.launch.writes for each in model.plan.kernels] == [("uint8",), ("float32",)]


def test_int32_operands_wrap():
    a, b = extremes("int32", 9, 11), extremes("int32", 11, 20)
    np.testing.assert_array_equal(
        apollo_tvm.compile(relax_module(lambda _, a, b: R.matmul(a, b), a, b))(a, b), a @ b
    )


@on_x86
@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        ({"mcpu": "znver4"}, r"vpdpbusd.*zmm"),
        ({"mcpu": "alderlake"}, r"\{vex\}\s+vpdpbusd.*ymm"),
        ({"mcpu": "skylake-avx512"}, r"vpmaddwd.*zmm"),
        ({"mcpu": "haswell"}, r"vpmaddwd.*ymm"),
        ({"mcpu": "x86-64"}, r"\spmaddwd"),
        ({"mcpu": "neoverse-n1", "mtriple": "aarch64-linux-gnu"}, r"sdot"),
    ],
    ids=lambda each: each["mcpu"] if isinstance(each, dict) else "",
)
def test_each_cpu_gets_its_instruction(target, wanted):
    x, w = extremes("int8", 12, 64), extremes("int8", 64, 32)
    module = relax_module(lambda _, x: R.matmul(centred(x, 5), centred(relax.const(w), 0)), x)
    code = str(apollo_tvm.explain(module, target=tvm.target.Target({"kind": "llvm", **target}), code="asm"))
    assert re.search(wanted, code)
    assert "pmaddubsw" not in code


@on_x86
@pytest.mark.parametrize(("cpu", "wanted"), [("znver4", "vpdpwssd.*zmm"), ("alderlake", "vpdpwssd.*ymm")])
def test_two_activations_get_the_instruction_for_pairs(cpu, wanted):
    a, b = extremes("uint8", 12, 64), extremes("uint8", 64, 32)
    module = relax_module(lambda _, a, b: R.matmul(dequantized(a, 5, 0.5), dequantized(b, 7, 0.5)), a, b)
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu})
    assert re.search(wanted, str(apollo_tvm.explain(module, target=target, code="asm")))


def saved_bytes(model, tmp_path):
    model.save(tmp_path / "model")
    return (tmp_path / "model").stat().st_size


@pytest.mark.parametrize(
    "dtype", ["float16", ml_dtypes.bfloat16, "int8"], ids=["float16", "bfloat16", "int8"]
)
def test_a_narrow_weight_is_widened_where_it_is_read(dtype, tmp_path):
    w = (normal(701, 1530) * 20).astype(dtype)
    weight = relax.const(tvm.runtime.tensor(w))
    module = relax_module(
        lambda _, x: R.matmul(x, R.astype(weight, "float32")), [tirx.Var("m", "int64"), 701]
    )
    model = apollo_tvm.compile(module)
    for x in (normal(1, 701), normal(50, 701)):
        assert_close(model(x), x.astype(float) @ w.astype(float))
    assert len(model.plan.kernels) == 1
    assert saved_bytes(model, tmp_path) < 1.15 * w.nbytes


@pytest.mark.parametrize(
    ("kind", "bytes_each", "error"),
    [(None, 4, 1e-5), ("float16", 2, 1e-3), ("int8", 1, 0.02), ("int4", 0.66, 0.2)],
)
def test_weights_are_narrowed_on_request_and_a_tied_one_is_stored_once(kind, bytes_each, error, tmp_path):
    table, ids = normal(6001, 256), np.array([0, 6000, 17])

    def graph(_, ids):
        return R.matmul(R.take(relax.const(table), ids, 0), relax.const(np.ascontiguousarray(table.T)))

    model = apollo_tvm.compile(relax_module(graph, ids), weights=kind)
    want = table[ids].astype(float) @ table.T
    assert error / 100 * bool(kind) < np.linalg.norm(model(ids) - want) / np.linalg.norm(want) < error
    assert saved_bytes(model, tmp_path) < 1.15 * bytes_each * table.size


def test_a_gather_reads_a_tied_weight_from_tiles_that_start_inside_a_panel():
    table, ids = normal(1001, 64), np.array([0, 1000, 17, 536])

    def graph(_, ids):
        return R.matmul(R.take(relax.const(table), ids, 0), relax.const(np.ascontiguousarray(table.T)))

    def in_ragged_columns(tiler, stages, outputs, every=False):
        cuts = tuple(Cut(axis, 250) for axis in stages[0].kept if axis.extent.value == 1001)
        return [TileGroup((TiledStage(stages[0], cuts),), tuple(outputs))]

    with (
        mock.patch("apollo_tvm.plan.tiler.Tiler.loops", in_ragged_columns),
        mock.patch("apollo_tvm.compiler.fuse.gathering_from", wraps=gathering_from) as gathering,
    ):
        model = apollo_tvm.compile(relax_module(graph, ids), layers=1)
    assert [each.packing.cuts != () for each in gathering.call_args.args[1].values()] == [True]
    assert_close(model(ids), table[ids].astype(float) @ table.T)


@pytest.mark.parametrize("kind", ["float16", "int8", "int4"])
def test_a_narrowed_filter_is_right_in_ragged_tiles(kind):
    """Its values are ones that every kind holds exactly."""
    x, w = (
        normal(1, 32, 6, 7),
        np.random.default_rng(0).choice([0, 1905 / 1024], (21, 32, 3, 3)).astype("float32"),
    )
    module = relax_module(lambda _, x: R.nn.conv2d(x, relax.const(w), padding=1), x)
    with tiny_tiles():
        assert_close(apollo_tvm.compile(module, weights=kind)(x), apollo_tvm.compile(module)(x), 1e-5)


def test_a_weight_that_a_narrow_type_cannot_hold_stays_as_it_is():
    x, w = normal(2, 64), normal(64, 64) * 1e6
    module = relax_module(lambda _, x: R.matmul(x, relax.const(w)), x)
    assert_close(apollo_tvm.compile(module, weights="float16")(x), x.astype(float) @ w)
    with pytest.raises(ValueError, match="weights must be None, 'float16', 'int8' or 'int4', not 'q4'"):
        apollo_tvm.compile(module, weights="q4")


@settings(max_examples=10)
@given(
    instruction=st.sampled_from(["native", "native", "vpdpbusd", "sdot"]),
    rows=st.sampled_from([1, 4, 23]),
    blocks=st.sampled_from([2, 3, 70]),
    block=st.sampled_from([16, 32, 32, 128]),
    columns=st.sampled_from([7, 50]),
    bits=st.sampled_from([4, 4, 8]),
)
def test_block_scales_leave_the_sum_over_a_block(instruction, rows, blocks, block, columns, bits):
    a, scales = normal(rows, blocks, block), normal(columns, blocks)
    a[0, 0] = 0
    packed, zeros = (
        extremes("uint8", columns, blocks, block * bits // 8),
        extremes("uint8", columns, -(-blocks * bits // 8)),
    )
    attrs = {"K": blocks * block, "N": columns, "bits": bits, "block_size": block, "accuracy_level": 4}
    graph, inputs = graph_of((MS + "MatMulNBits", [Given(a.reshape(rows, -1)), packed, scales, zeros], attrs))
    with (
        with_instruction(instruction),
        mock.patch.object(body, "ScaledContractor", wraps=body.ScaledContractor) as used,
    ):
        got = apollo_tvm.compile(graph, cache=False)(**inputs)
    assert used.called
    levels, zeros = (
        (x[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(*x.shape[:-1], -1)
        for x in (packed, zeros)
    )
    step = np.abs(a).max(2, keepdims=True) / np.float32(127)
    rounded = np.rint(a / np.maximum(step, np.float32(1e-30))) * step.astype(float)
    assert_close(got, np.einsum("mbk,nbk,nb->mn", rounded, levels - zeros[:, :blocks, None], scales))
