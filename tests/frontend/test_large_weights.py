"""Large weights are read past protobuf, whose own result is the reference."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import apollo_tvm
from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.onnx.file import load_apart, load_onnx, onnx_digest
from apollo_tvm.frontend.onnx.skimming import LARGE

TYPES = (TensorProto.FLOAT, TensorProto.BFLOAT16, TensorProto.INT8, TensorProto.INT4, TensorProto.INT64)


def model_of(*weights, nodes=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 256]) for name in "xy")
    graph = helper.make_graph(nodes or [helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y], weights)
    return helper.make_model(graph, doc_string="a" * LARGE, opset_imports=[helper.make_opsetid("", 21)])


def random_weight(rng, name):
    kind, count = rng.choice(TYPES), int(rng.choice([2, LARGE - 2, LARGE, 2 * LARGE + 2]))
    if rng.random() < 0.2:
        return helper.make_tensor(name, TensorProto.FLOAT, [count], rng.random(count).tolist())
    bits = 4 if kind == TensorProto.INT4 else 8 * helper.tensor_dtype_to_np_dtype(kind).itemsize
    content = rng.bytes(count * bits // 8)
    return TensorProto(name=name, data_type=kind, dims=[2, count // 2], raw_data=content, doc_string="last")


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_a_file_gives_the_model_that_was_saved_and_the_same_key(tmp_path, seed, external):
    rng = np.random.default_rng(seed)
    model = model_of(*(random_weight(rng, f"w{n}") for n in range(6)))
    saved = onnx.load_from_string(model.SerializeToString())
    onnx.save(saved, path := tmp_path / "m.onnx", save_as_external_data=external)
    assert load_onnx(path) == model
    bare, arrays = load_apart(path)
    assert onnx_digest(bare, arrays) == onnx_digest(model, {})
    for array in arrays.values():
        array.view(np.uint8)[-1, -1] ^= 1
        assert onnx_digest(bare, arrays) != onnx_digest(model, {})
        array.view(np.uint8)[-1, -1] ^= 1


def test_a_large_weight_is_read_once_and_multiplied(tmp_path):
    w, x = np.split(np.random.default_rng(0).standard_normal((258, 256), np.float32), [256])
    nodes = [helper.make_node("Transpose", ["w"], ["t"]), helper.make_node("MatMul", ["x", "t"], ["y"])]
    onnx.save(model_of(numpy_helper.from_array(w, "w"), nodes=nodes), path := tmp_path / "m.onnx")
    bare, arrays = load_apart(path)
    assert list(arrays) == ["w"] and not bare.graph.initializer[0].raw_data
    np.testing.assert_allclose(apollo_tvm.compile(path)(x), x.astype(float) @ w.T, atol=1e-4)


def test_a_large_weight_of_the_wrong_length_is_named(tmp_path):
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[256, 256], raw_data=bytes(LARGE))
    model = model_of(weight, nodes=[helper.make_node("MatMul", ["x", "w"], ["y"])])
    onnx.save(model, path := tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="the damaged weight 'w'"):
        apollo_tvm.compile(path)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    content = model_of(numpy_helper.from_array(np.ones(LARGE, np.float32), "w")).SerializeToString()
    for length in (*range(1, 8), *range(LARGE, len(content), 9973), *range(len(content) - 70, len(content))):
        (path := tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(ModelError, match="cut short"):
            apollo_tvm.compile(path)
