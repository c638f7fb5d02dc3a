"""Quantized operators and ONNX Runtime's own, against ONNX Runtime."""

import functools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import apollo_tvm
from tests.cuda.devices import on_each_device
from tests.helpers import as_tuple, assert_close, normal, onnx_text

MS = "com.microsoft."


def levels(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([1, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(size, *shape):
    return (size * np.random.default_rng(shape).uniform(0.5, 1.5, shape)).astype("float32")


def u8(*shape):
    return levels(np.uint8, *shape)


def s8(*shape):
    return levels(np.int8, *shape)


class Given:
    """An input of the graph. Plain arrays are its weights."""

    def __init__(self, array):
        self.array = array


def graph_of(*nodes):
    """A node is its operator, its operands and its attributes. `...` is the node before's first result."""
    made, weights, inputs = [], [], {}
    for number, (operator, operands, attrs) in enumerate(nodes):
        names, attrs = [], dict(attrs)
        for n, each in enumerate(operands):
            names.append("" if each is None else f"y{number - 1}_0" if each is ... else f"x{number}_{n}")
            if isinstance(each, int):
                names[-1] = f"y{each}_0"
            elif isinstance(each, Given):
                inputs[names[-1]] = np.asarray(each.array)
            elif each is not None and each is not ...:
                weights.append(onnx.numpy_helper.from_array(np.asarray(each), names[-1]))
        domain, _, name = operator.rpartition(".")
        outputs = [f"y{number}_{n}" for n in range(attrs.pop("results", 1))]
        made.append(onnx.helper.make_node(name, names, outputs, domain=domain, **attrs))
    types = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    graph = onnx.helper.make_graph(made, "g", types, [onnx.ValueInfoProto(name=n) for n in outputs], weights)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(MS[:-1], 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs


def check(*nodes, tolerance=2e-5, build=apollo_tvm.compile):
    model, inputs = graph_of(*nodes)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    compiled = build(model)
    for got, want in zip(as_tuple(compiled(**inputs)), expected, strict=True):
        assert got.dtype == want.dtype
        if got.itemsize == 1:  # a tie may round either way
            assert np.abs(got.astype(int) - want).max() <= 1 and (got != want).mean() < 0.02
            assert len(np.unique(want)) > 2
        else:
            assert_close(got, want, tolerance * (got.dtype.kind == "f"))
    assert not compiled.plan.fallbacks
    return compiled.plan


X, ZERO, SCALE = Given(u8(2, 5, 48)), np.uint8(121), np.float32(0.02)
IMAGE, FILTER = Given(u8(1, 6, 7, 9)), s8(10, 6, 3, 3) // 2  # ONNX Runtime saturates at larger ones
W, FLOATS, MASK = (
    s8(48, 20) // 2,
    Given(normal(2, 5, 48)),
    Given(np.int32([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]])),
)
Q, OUT = [X, SCALE, ZERO], [np.float32(0.03), np.uint8(100)]
BIAS, IDS = normal(48), Given(np.int32([[3, 0, 8], [1, 1, 7]]))
OPERATORS = [
    ("MatMulInteger", [X, u8(48, 20), ZERO, u8(20)], {}),
    ("MatMulInteger", [X, Given(u8(2, 48, 20)), Given(ZERO), Given(ZERO)], {}),
    ("QLinearMatMul", [*Q, W, scales(1e-3, 20), np.zeros(20, "int8"), *OUT], {}),
    ("ConvInteger", [IMAGE, u8(10, 6, 3, 3), Given(ZERO), ZERO], {"pads": [1, 0, 1, 2]}),
    ("ConvInteger", [IMAGE, u8(10, 6, 2, 2), ZERO], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    (
        "QLinearConv",
        [IMAGE, SCALE, ZERO, FILTER, scales(1e-3, 10), np.zeros(10, "int8"), *OUT, s8(10) * np.int32(99)],
        {"pads": [1] * 4},
    ),
    ("QLinearConv", [IMAGE, SCALE, ZERO, FILTER[:6, :1], np.float32(2e-3), np.int8(0), *OUT], {"group": 6}),
    ("DequantizeLinear", [Given(s8(5, 40)), scales(1, 5, 3), s8(5, 3)], {"block_size": 16}),
    ("QuantizeLinear", [FLOATS, scales(0.02, 2, 5, 3), u8(2, 5, 3)], {"block_size": 16, "axis": -1}),
    (MS + "DynamicQuantizeMatMul", [FLOATS, W, scales(1, 20), None, normal(20)], {}),
    (MS + "MatMulIntegerToFloat", [X, W, Given(SCALE), scales(1, 20), Given(ZERO), None, normal(20)], {}),
    (
        MS + "QGemm",
        [
            Given(u8(5, 48)),
            SCALE,
            ZERO,
            W.T,
            scales(1e-3, 20),
            np.zeros(20, "int8"),
            s8(20) * np.int32(9),
            *OUT,
        ],
        {"transB": 1, "alpha": 0.5},
    ),
    (MS + "QLinearAdd", [*Q, u8(48), SCALE / 2, ZERO, *OUT], {}),
    (MS + "QLinearMul", [*Q, Given(u8(2, 5, 1)), SCALE, ZERO, *OUT], {}),
    (MS + "QLinearWhere", [Given(normal(2, 5, 48) > 0), *Q, u8(2, 5, 48), SCALE / 2, ZERO, *OUT], {}),
    (MS + "QLinearSigmoid", [*Q, np.float32(1 / 256), np.uint8(0)], {}),
    (MS + "QLinearLeakyRelu", [*Q, *OUT], {"alpha": 0.13}),
    (MS + "QLinearSoftmax", [*Q, np.float32(1 / 256), np.uint8(0)], {"axis": -1, "opset": 13}),
    (MS + "QLinearConcat", [*OUT, *Q, u8(2, 1, 48), np.float32(0.013), ZERO], {"axis": 1}),
    (MS + "QLinearGlobalAveragePool", [IMAGE, SCALE, ZERO, np.float32(0.0037), ZERO], {"channels_last": 1}),
    (MS + "QLinearAveragePool", [IMAGE, SCALE, ZERO, np.float32(0.0171), ZERO], {"kernel_shape": [3, 3]}),
    (MS + "QAttention", [X, s8(48, 48) // 2, BIAS, SCALE, scales(2e-3, 48), MASK, ZERO], {"num_heads": 2}),
    (MS + "MatMulNBits", [FLOATS, u8(21, 3, 8), scales(1, 63)], {"K": 48, "N": 21, "block_size": 16}),
    (
        MS + "MatMulNBits",
        [FLOATS, u8(21, 2, 16), scales(1, 21, 2), u8(21), None, normal(21)],
        {"K": 48, "N": 21, "block_size": 32},
    ),
    (
        MS + "MatMulNBits",
        [FLOATS, u8(9, 3, 8), scales(1, 27), scales(7, 27)],
        {"K": 48, "N": 9, "block_size": 16},
    ),
    (
        MS + "MatMulNBits",
        [FLOATS, u8(9, 3, 16), scales(1, 27)],
        {"K": 48, "N": 9, "block_size": 16, "bits": 8},
    ),
    (MS + "GatherBlockQuantized", [levels(ml_dtypes.int4, 9, 32), IDS, scales(1, 9, 2)], {"block_size": 16}),
    (MS + "GatherBlockQuantized", [u8(9, 16), IDS, scales(1, 9, 2)], {"block_size": 16}),
    (
        MS + "QEmbedLayerNormalization",
        [
            IDS,
            None,
            u8(9, 8),
            u8(4, 8),
            None,
            u8(8),
            u8(8)[::-1],
            None,
            SCALE,
            SCALE,
            None,
            SCALE,
            SCALE,
            ZERO,
            ZERO,
            None,
            ZERO,
            ZERO,
        ],
        {"results": 2},
    ),
    (
        MS + "MultiHeadAttention",
        [
            FLOATS,
            Given(normal(2, 5, 48, seed=1)),
            Given(normal(2, 5, 24)),
            normal(120),
            MASK,
            Given(normal(1, 3, 5, 5)),
        ],
        {"num_heads": 3},
    ),
    (
        MS + "MultiHeadAttention",
        [
            FLOATS,
            FLOATS,
            FLOATS,
            None,
            None,
            None,
            Given(normal(2, 3, 4, 16)),
            Given(normal(2, 3, 4, 16, seed=1)),
        ],
        {"num_heads": 3, "unidirectional": 1, "scale": 0.1, "results": 3},
    ),
    (
        MS + "MultiHeadAttention",
        [FLOATS, Given(normal(2, 3, 7, 16)), Given(normal(2, 3, 7, 16, seed=1))],
        {"num_heads": 3},
    ),
    (MS + "FusedMatMul", [FLOATS, Given(normal(2, 7, 48))], {"transB": 1, "alpha": 0.25}),
    (
        MS + "FusedMatMul",
        [Given(normal(4, 2, 5)), Given(normal(4, 2, 3))],
        {"transA": 1, "transBatchA": 1, "transBatchB": 1},
    ),
    (
        MS + "FusedGemm",
        [Given(normal(5, 8)), normal(8, 48), BIAS],
        {"activation": "LeakyRelu", "activation_alpha": 0.2},
    ),
    (
        MS + "FusedConv",
        [Given(normal(1, 3, 5, 5)), normal(4, 3, 3, 3), normal(4), Given(normal(1, 4, 3, 3))],
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
    ),
    (MS + "QuickGelu", [FLOATS], {}),
    (
        MS + "SkipSimplifiedLayerNormalization",
        [FLOATS, Given(normal(5, 48)), BIAS, BIAS[::-1]],
        {"epsilon": 0.1},
    ),
    ("SimplifiedLayerNormalization", [FLOATS, BIAS], {"epsilon": 0.1}),
]


@pytest.mark.parametrize("node", OPERATORS, ids=lambda node: node[0].removeprefix(MS))
def test_an_operator_matches_onnx_runtime(node):
    check(node)


@on_each_device
@pytest.mark.parametrize(
    "name", ["MatMulInteger", "QLinearConv", MS + "MatMulNBits", MS + "DynamicQuantizeMatMul"]
)
def test_a_quantized_product_is_right_on_cuda(device, name):
    check(next(node for node in OPERATORS if node[0] == name), build=device)


def is_integer(plan):
    stages = [stage for kernel in plan.kernels for stage in kernel.stages]
    return any(
        stage.form == "contraction" and "float32" not in stage.mdh.partition("md_hom")[2] for stage in stages
    )


@pytest.mark.parametrize(
    ("weight", "attrs", "product", "integer"),
    [
        ([s8(48, 20), scales(1e-3, 20)], {"axis": 1}, ("MatMul", {}), True),
        ([u8(20, 48), scales(1e-3, 20), u8(20)], {"axis": 0}, ("Gemm", {"transB": 1, "alpha": 0.5}), True),
        (
            [s8(48, 20), scales(1e-3, 48)],
            {"axis": 0},
            ("MatMul", {}),
            False,
        ),  # the scale varies along the depth
        (
            [levels(ml_dtypes.int4, 48, 20), scales(0.02, 3, 20)],
            {"axis": 0, "block_size": 16},
            ("MatMul", {}),
            False,
        ),
        (
            [levels(ml_dtypes.uint4, 48, 20), scales(0.02, 2, 20), levels(ml_dtypes.uint4, 2, 20)],
            {"axis": 0, "block_size": 32},
            ("MatMul", {}),
            False,
        ),
    ],
)
def test_scales_leave_a_sum_that_they_do_not_vary_along(weight, attrs, product, integer):
    plan = check(
        ("DequantizeLinear", weight, attrs),
        ("DequantizeLinear", [Given(u8(30, 48)), SCALE, ZERO], {}),
        (product[0], [..., 0], product[1]),
        ("QuantizeLinear", [..., *OUT], {}),
    )
    assert len(plan.kernels) == 1
    assert is_integer(plan) == integer


def test_a_quantized_convolution_with_its_neighbours_is_one_integer_stage():
    plan = check(
        ("DequantizeLinear", [s8(10, 3, 3, 3), scales(1e-3, 10), np.zeros(10, "int8")], {"axis": 0}),
        ("DequantizeLinear", [Given(s8(1, 3, 8, 8)), SCALE, np.int8(-9)], {}),
        ("Conv", [..., 0, normal(10)], {"pads": [1] * 4}),
        ("Relu", [...], {}),
        ("QuantizeLinear", [..., *OUT], {}),
    )
    assert is_integer(plan)
    assert not [s for kernel in plan.kernels for s in kernel.stages if " / " in s.mdh], "scales are folded"


def test_what_is_quantized_and_dequantized_at_once_saturates():
    x = Given(np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 0.5, -0.0] * 5))
    for zero in (ZERO, np.int8(3)):
        check(("QuantizeLinear", [x, SCALE, zero], {}), ("DequantizeLinear", [..., SCALE, zero], {}))


def test_a_half_network_is_as_near_to_float32_as_onnx_runtime_is():
    half = [(normal(128, 128, seed=n) / 11).astype("float16") for n in range(4)]
    layers = [node for w in half for node in (("MatMul", [..., w], {}), ("Tanh", [...], {}))]
    x = normal(9, 128).astype("float16").astype("float32")
    model, inputs = graph_of(("Cast", [Given(x)], {"to": 10}), *layers, ("Cast", [...], {"to": 1}))
    want = functools.reduce(lambda h, w: np.tanh(h @ w), half, x.astype(float))
    assert_close(apollo_tvm.compile(model)(**inputs), want, 1e-5)


NBITS = {"K": 48, "N": 21, "block_size": 16}


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        (
            ("DequantizeLinear", [X, scales(1, 4)], {}),
            r"its scale has the shape \[4\], but axis 1 of \[2, 5, 48\] needs \[5\]",
        ),
        (("DequantizeLinear", [X, scales(1, 5), u8(3)], {}), r"its zero point has the shape \[3\]"),
        (("DequantizeLinear", [X, SCALE, np.int8(0)], {}), "its zero point is int8, but the tensor is uint8"),
        (("DequantizeLinear", [X, np.float32("nan")], {}), "its scale is not finite"),
        (("DequantizeLinear", [X, np.int32(2)], {}), "its scale must be a tensor of floats"),
        (("DequantizeLinear", [X, scales(1, 5)], {"axis": 3}), "its scales lie along axis 3"),
        (
            ("DequantizeLinear", [X, scales(1, 2, 5, 2)], {"axis": 2, "block_size": 16}),
            "in blocks of 16 needs",
        ),
        (
            ("QuantizeLinear", [FLOATS, scales(1, 2, 5, 2)], {"axis": 2, "block_size": -4}),
            "its block size is -4",
        ),
        (("QLinearMatMul", [*Q, W, scales(1, 19), np.int8(0), *OUT], {}), "its B's scale has the shape"),
        (("ConvInteger", [IMAGE, FILTER, u8(6)], {}), "its image's zero point must be one number"),
        ((MS + "MatMulNBits", [FLOATS, u8(21, 3, 8), scales(1, 62)], NBITS), "its scale has 62 elements"),
        (
            (MS + "MatMulNBits", [FLOATS, u8(21, 3, 8), scales(1, 63), u8(21)], NBITS),
            "its zero point has 21 elements",
        ),
        (
            (MS + "MatMulNBits", [FLOATS, u8(21, 3, 8), scales(1, 63)], NBITS | {"block_size": 24}),
            "its block size is 24",
        ),
        ((MS + "MatMulNBits", [FLOATS, u8(21, 3, 8), scales(1, 63)], NBITS | {"bits": 3}), "have 3 bits"),
        (("Add", [levels(ml_dtypes.int4, 4), FLOATS], {}), "int4 is not supported"),
    ],
)
def test_a_malformed_parameter_is_refused_by_name(node, problem):
    with pytest.raises(apollo_tvm.ModelError, match=f"'y0_0'.*{problem}"):
        apollo_tvm.compile(graph_of(node)[0])


def test_a_tied_table_of_four_bits_is_stored_once():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> g (int64[n] ids) => (float[] y) {
        shape = Constant<value_ints = [4096, 128]>()  table = Reshape(w, shape)
        x = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(table, ids, s)
        axis = Constant<value_int = 0>()  h = CumSum(x, axis)
        y = com.microsoft.MatMulNBits<K = 256, N = 4096, block_size = 32, accuracy_level = 4>(h, w, s) }"""
    )
    w, s = np.random.default_rng(0).integers(256, size=(4096, 8, 16), dtype="uint8"), normal(4096, 8) / 50
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (w, s), "ws"))
    compiled = apollo_tvm.compile(model)
    table = ((w[..., None] >> [0, 4] & 15).reshape(4096, 8, 32) - 8) * s[..., None]
    table, ids = table.reshape(4096, 256), np.array([5, 4095, 0])
    assert_close(compiled(ids), (table[ids].cumsum(0) @ table.T).astype("float32"), 1e-2)
    assert max(kernel.bytes_written for kernel in compiled.plan.kernels) < table.nbytes / 3, "nor widened"
    assert sum(each.numpy().nbytes for each in compiled._program.weights) < 1.1 * (w.nbytes + s.nbytes)


def test_a_dynamically_quantized_convolution_pads_its_bytes():
    x, w = normal(2, 8, 7, 9) + 0.7, s8(20, 8, 3, 3)
    model = onnx_text(
        "(float[2, 8, 7, 9] x) => (int32[] y)",
        "q, scale, zero = DynamicQuantizeLinear(x) y = ConvInteger<pads = [1, 2, 0, 1]>(q, w, zero)",
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    compiled = apollo_tvm.compile(model)
    np.testing.assert_array_equal(compiled(x), ReferenceEvaluator(model).run(None, {"x": x})[0])
    (product,) = (s for kernel in compiled.plan.kernels for s in kernel.stages if s.form == "contraction")
    assert "md_hom((int32(x" in product.mdh
