"""Inputs in other forms than the model's own, and inputs that would lead a kernel astray."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm import InputError
from apollo_tvm.frontend.sizes.requirements import requirements_of
from apollo_tvm.frontend.sources import to_relax
from tests.cuda.devices import emulated, needs_emulator, on_each_device
from tests.helpers import assert_close, normal, onnx_text, relax_module
from tests.interface.test_model import misaligned, read_only

A, IDS = normal(70, 3), np.arange(70, dtype=np.int32)


@pytest.fixture(scope="module")
def shift():
    signature = "(float[n, 3] a, float s, int32[n] i) => (float[n, 3] y, int32[n] j, float[n, 3] z)"
    # j is -i, by way of a scatter that multiplies, so that TVM's own code reads an input too.
    body = """y = Add(a, s) k = Constant<value = int64 {0}>() z = CumSum(a, k)
        n = Size(i) one = Constant<value_int = 1>() all = Range(k, n, one) shape = Shape(i)
        signs = ConstantOfShape<value = int32[1] {-1}>(shape)
        j = ScatterElements<reduction = "mul">(i, all, signs)"""
    model = apollo_tvm.compile(onnx_text(signature, body))
    assert model.plan.fallbacks
    return model


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.tolist(),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.array(x, order="F"),
        lambda x: np.stack([x, x], -1)[..., 1],
        lambda x: misaligned(x, 1),
        lambda x: x[()],
        read_only,
    ],
    ids=["python", "swapped", "fortran", "strided", "misaligned", "numpy-scalar", "read-only"],
)
def test_every_form_of_an_array_gives_the_same(shift, form):
    assert_close(
        shift(*map(form, (A, np.array(2, np.float32), IDS))), [A + 2, -IDS, A.astype(float).cumsum(0)]
    )


def test_empty_inputs_give_empty_results(shift):
    assert [each.shape for each in shift(A[:0], 2, [])] == [(0, 3), (0,), (0, 3)]


@pytest.mark.parametrize(
    ("values", "message"),
    [([0.5], "int32 cannot hold"), ([2**31], "int32 cannot hold"), ([[1], []], "its rows differ in length")],
)
def test_a_list_is_not_rounded_or_wrapped(shift, values, message):
    with pytest.raises(InputError, match=f"input 'i': {message}"):
        shift(A[:1], 2, values)


EMBEDDING = onnx_text(
    "(float[v, 8] t, int64[b, n] mask, int32[b, n] ids) => (float[] y)",
    "s = Constant<value = int64[1] {-1}>() w = Cast<to = 7>(ids) f = Reshape(w, s) y = Gather(t, f)",
)


@on_each_device
def test_a_bad_token_is_named_before_any_cuda_kernel_runs(device):
    model, table, mask = device(EMBEDDING), normal(50, 8), np.full((1, 2), 999)
    for bad in (50, -51):
        with pytest.raises(InputError, match=f"input 'ids' holds {bad}, and only -50 to 49 are valid"):
            model(table, mask, [[3, bad]])
        assert not getattr(model, "launches", None)
    np.testing.assert_array_equal(model(table, mask, [[49, -50]]), table[[49, 0]])


@needs_emulator
def test_a_bad_index_that_the_model_computes_still_stops_the_kernel():
    model = emulated(onnx_text("(float[5] t, int64[2] i) => (float[] y)", "j = Add(i, i) y = Gather(t, j)"))
    with pytest.raises(InputError, match="outside its axis; input 'i' holds 0 to 3"):
        model(normal(5), [0, 3])


@pytest.mark.parametrize(
    ("body", "bounds"),
    [
        ("y = Gather<axis = 1>(t, i)", [(1, -7, 6)]),
        ("y = GatherElements(t, i)", [(1, -5, 4)]),
        ("j = Abs(i) y = Gather(t, j)", []),
        ("j = Cast<to = 3>(i) k = Cast<to = 7>(j) y = Gather(t, k)", []),
        ("a = Constant<value = int64 {0}>() j = Gather(i, a) y = Gather(t, j)", []),
    ],
)
def test_the_host_checks_only_inputs_that_are_indices_throughout(body, bounds):
    module, _ = to_relax(onnx_text("(float[5, 7] t, int64[n, 3] i) => (float[] y)", body))
    assert requirements_of(module).index_bounds([(5, 7), (2, 3)]) == bounds
    assert requirements_of(module).index_bounds([(5, 7), (0, 3)]) == []


def test_a_torch_embedding_takes_no_negative_token():
    ids = torch.tensor([[1, 2]])
    with pytest.raises(InputError, match="holds -1, and only 0 to 8 are valid"):
        apollo_tvm.compile(torch.nn.Embedding(9, 4), [ids])(ids - 2)


def trimmed(x):
    return R.exp(R.strided_slice(x, [0], [2], [x.ty.shape[0] - 2], assume_inbound=True))


@pytest.mark.parametrize("private", [True, False])
def test_the_sizes_of_a_called_function_are_checked(private):
    builder = relax.BlockBuilder()
    inner, x = (relax.Var("x", relax.TensorType([tvm.tirx.Var(n, "int64")], "float32")) for n in "mn")
    with builder.function("trim", [inner], private=private):
        trim = builder.emit_func_output(trimmed(inner))
    with builder.function("main", [x]):
        builder.emit_func_output(trim(R.concat([x, x])))
    model = apollo_tvm.compile(builder.get())
    assert_close(model(normal(3)), np.exp(np.tile(normal(3), 2)[2:-2]))
    with pytest.raises(InputError, match="but n is 1"):
        model(normal(1))


def test_the_sizes_of_a_branch_are_checked_only_if_it_is_taken(tmp_path):
    source = onnx_text(
        "(float[n] x, bool c) => (float y)",
        """y = If(c) <
            then_branch = a () => (float t) {
                s = Constant<value = int64[2] {-1, 4}>() r = Reshape(x, s) t = ReduceMax<keepdims = 0>(r)
            },
            else_branch = b () => (float e) { e = ReduceMin<keepdims = 0>(x) }>""",
    )
    apollo_tvm.compile(source).save(tmp_path / "model")
    model = apollo_tvm.load(tmp_path / "model")
    with pytest.raises(InputError, match=r"in the branch that these inputs take, reshape .* needs n =="):
        model(normal(6), True)
    assert model(normal(6), False) == normal(6).min()
    assert model(normal(8), True) == normal(8).max()


@pytest.mark.parametrize(
    "dtype", "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()
)
def test_each_type_comes_back_as_itself_in_memory_that_outlives_the_model(dtype):
    x = np.arange(12).reshape(3, 4).astype(dtype)
    model = apollo_tvm.compile(relax_module(lambda _, x: relax.op.permute_dims(x), x))
    x.flags.writeable = False
    results = [
        model(each) for each in (x, np.asfortranarray(x), x.view(np.matrix), x.astype(x.dtype.newbyteorder()))
    ]
    del model
    for each in results:
        assert each.dtype == dtype and each.flags.writeable and each.tolist() == x.T.tolist()
    assert not np.shares_memory(*results[:2])
