"""Models and tensors that are very large, or claim to be."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import tvm
from tvm import relax
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm import InputError, ModelError
from relay_passes import Simplify
from relay_passes.bindings import is_constant
from relay_passes.limits import MAX_NODES, MAX_RANK
from tests.helpers import assert_close, normal, onnx_text, relax_module


def constant(name, *values, dtype="int64"):
    return f"{name} = Constant<value = {dtype}[{len(values)}] {{{', '.join(map(str, values))}}}>() "


def test_too_many_nodes_are_refused():
    model = onnx_text("(float x) => (float y)", "y = Neg(x)")
    model.graph.node.extend([model.graph.node[0]] * MAX_NODES)
    with pytest.raises(ModelError, match="has 100,001 nodes, and the limit is 100,000"):
        apollo_tvm.compile(model)


def test_the_nodes_of_onnx_functions_count_at_each_call():
    model = onnx_text("(float x) => (float y)", "y = my.f40(x)")
    for depth in range(41):
        call = f"my.f{depth - 1}" if depth else "Neg"
        text = (
            f'<domain: "my", opset_import: ["" : 21]> f{depth} (x) => (y) {{ h = {call}(x) y = {call}(h) }}'
        )
        model.functions.append(onnx.parser.parse_function(text))
    with pytest.raises(ModelError, match=f"has {2**41:,} nodes"):
        apollo_tvm.compile(model)


def test_the_nodes_of_relax_functions_count_at_each_call():
    builder, callee = relax.BlockBuilder(), R.negative
    for name in [*(f"f{depth}" for depth in range(40)), "main"]:
        x = relax.Var("x", relax.TensorType([2], "float32"))
        with builder.function(name, [x], private=name != "main"):
            callee = builder.emit_func_output(callee(callee(x)))
    with pytest.raises(ModelError, match=f"has {2**41:,} nodes"):
        apollo_tvm.compile(builder.get())


def test_a_torch_program_has_the_same_limits(monkeypatch):
    program = torch.export.export(torch.nn.ReLU(), (torch.ones([1] * (MAX_RANK + 1)),))
    with pytest.raises(ModelError, match="33 dimensions"):
        apollo_tvm.compile(program)
    monkeypatch.setattr("apollo_tvm.frontend.limits.MAX_NODES", 2)
    with pytest.raises(ModelError, match="has 3 nodes"):
        apollo_tvm.compile(program)


def test_the_highest_rank_runs():
    x = normal(2, 3, *[1] * (MAX_RANK - 4), 2, 5)
    assert_close(apollo_tvm.compile(relax_module(lambda _, x: R.exp(R.permute_dims(x)), x))(x), np.exp(x.T))


@pytest.mark.parametrize(
    ("shape", "message"),
    [([1] * (MAX_RANK + 1), "33 dimensions, and the limit is 32"), ([2**31] * 3, f"{2**93:,} elements")],
)
def test_a_shape_past_the_limits_is_refused(shape, message):
    for source in (
        onnx_text(f"(float{shape} x) => (float[] y)", "y = Neg(x)"),
        onnx_text("() => (float[] y)", constant("s", *shape) + "y = ConstantOfShape(s)"),
        relax_module(lambda _, x: R.broadcast_to(x, shape), (1,)),
    ):
        with pytest.raises(ModelError, match=message):
            apollo_tvm.compile(source)


def test_a_weight_cannot_claim_more_than_it_holds():
    model = onnx_text("(float[1] x) => (float[] y)", "y = Add(x, w)")
    weight = onnx.TensorProto(name="w", data_type=1, dims=[10**10], raw_data=bytes(4))
    model.graph.initializer.append(weight)
    with pytest.raises(ModelError, match="weight 'w'"):
        apollo_tvm.compile(model)
    model.graph.ClearField("initializer")
    model.graph.sparse_initializer.add(values=weight, dims=[10**10])
    with pytest.raises(ModelError, match="weight 'w' is sparse"):
        apollo_tvm.compile(model)


def test_a_resized_axis_has_a_limit():
    model = onnx_text("(float[1] x) => (float[] y)", constant("s", 10**9) + "y = Resize(x, , , s)")
    with pytest.raises(ModelError, match="the resized axis has 1,000,000,000 elements"):
        apollo_tvm.compile(model)


def test_a_long_range_of_floats_is_computed_by_a_kernel():
    bounds = zip("abc", (-3, 3e4, 0.25), strict=True)
    text = "".join(f"{name} = Constant<value = float {{{value}}}>() " for name, value in bounds)
    model = apollo_tvm.compile(onnx_text("() => (float[] y)", text + "y = Range(a, b, c)"))
    np.testing.assert_array_equal(model(), np.arange(-3, 3e4, 0.25))
    assert len(model.plan.kernels) == 1


def test_folding_stops_at_its_budget_but_never_for_weights(monkeypatch):
    monkeypatch.setattr("relay_passes.folding.FOLDED_ELEMENTS", 2500)

    def graph(_, x):
        made = [R.full([1000], relax.const(float(n))) for n in range(4)]
        return relax.Tuple([x + each for each in (*made, R.negative(relax.const(normal(1000))))])

    bindings = Simplify()(relax_module(graph, (1000,)))["main"].body.blocks[0].bindings
    sums = [each.value for each in bindings if getattr(each.value, "op", None) == tvm.ir.Op.get("relax.add")]
    assert [is_constant(each.args[1]) for each in sums] == [True, True, False, False, True]


def test_a_shared_weight_is_folded_for_every_layer(monkeypatch):
    monkeypatch.setattr("relay_passes.folding.FOLDED_ELEMENTS", 0)
    weight = relax.const(normal(5, 5) / 3)

    def graph(builder, x):
        for _ in range(12):
            x = builder.emit(R.matmul(x, R.permute_dims(weight)))
        return x + R.permute_dims(weight, [0, 1]) + R.negative(weight) + R.abs(weight)

    module, w = relax_module(graph, (5, 5)), weight.value.numpy().astype(float)
    assert "permute_dims" not in Simplify()(module).script()
    expected = normal(5, 5) @ np.linalg.matrix_power(w.T, 12) + abs(w)
    assert_close(apollo_tvm.compile(module)(normal(5, 5)), expected)


ENORMOUS = (
    constant("one", 1, dtype="float")
    + constant("square", 10**5, 10**5)
    + constant("long", 10**10)
    + constant("pads", 10**10, 0)
    + "i0 = Constant<value = int64 {0}>() i1 = Constant<value = int64 {1}>() "
    + "i2 = Constant<value = int64 {10000000000}>() "
    + "f0 = Cast<to = 1>(i0) f1 = Cast<to = 1>(i1) f2 = Cast<to = 1>(i2) "
    + "a = ConstantOfShape(square) b = Expand(one, square) c = Range(i0, i2, i1) d = Range(f0, f2, f1) "
    + "e = Tile(one, long) f = Pad(one, pads) g0 = Identity(one) "
    + "".join(f"n{k} = Neg(g{k}) g{k + 1} = Concat<axis = 0>(g{k}, n{k}) " for k in range(33))
)
UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
import apollo_tvm
model = apollo_tvm.compile(sys.argv[1], threads=1, cache=False)
try:
    model()
except MemoryError as error:
    print(error)
"""


@pytest.mark.slow
def test_enormous_constants_compile_in_4_gb_and_their_results_are_an_error(tmp_path):
    outputs = "float[] a, float[] b, int64[] c, float[] d, float[] e, float[] f, float[] g33"
    onnx.save(onnx_text(f"() => ({outputs})", ENORMOUS), tmp_path / "small.onnx")
    run = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, tmp_path / "small.onnx"],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"},  # both reserve for each core
    )
    assert run.returncode == 0, run.stderr
    assert "not enough memory" in run.stdout


def test_sizes_whose_product_would_overflow_are_refused():
    n = tvm.tirx.Var("n", "int64")
    model = apollo_tvm.compile(relax_module(lambda _, x: R.broadcast_to(x, [n, n, n, n]), (n,)))
    with pytest.raises(InputError, match="but n is 65536"):
        model(np.zeros(1 << 16, np.float32))
    np.testing.assert_array_equal(model(normal(2)), np.broadcast_to(normal(2), [2] * 4))


@pytest.mark.parametrize("rows", [2**16 + 2, "n"])
def test_elements_past_two_to_the_31_are_found(rows):
    """Pages that are never touched take no memory."""
    x = np.zeros((2**16 + 2, 2**15), np.int8)
    x[-2:] = np.random.default_rng(0).integers(-60, 60, (2, 2**15))
    model = apollo_tvm.compile(
        onnx_text(
            f"(int8[{rows}, {2**15}] x, int32[2] i) => (int8[] a, int8[] b, int8[] c)",
            constant("start", 2**16)
            + constant("end", 2**16 + 2)
            + constant("axes", 1)
            + "a = Gather(x, i) s = Slice(x, start, end) t = Add(s, s) b = Transpose(t) "
            + "c = ReduceMax<keepdims = 0>(s, axes)",
        )
    )
    at = np.int32([2**16 + 1, -2])
    assert_close(model(x, at), [x[at], 2 * x[-2:].T, x[-2:].max(1)], 0)
