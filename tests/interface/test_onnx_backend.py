"""ONNX's backend interface, and a sample of ONNX's own node tests through it."""

import random
import unittest
import warnings

import numpy as np
import onnx
import onnx.backend.test
import pytest

import apollo_tvm
from apollo_tvm import onnx_backend
from tests.helpers import assert_close, normal, onnx_text

SAMPLE = 40
# Every other test of the sample must give the right result.
REFUSED = {
    "test_cast_UINT2_to_FLOAT16_cpu",
    "test_cast_e8m0_FLOAT16_to_FLOAT8E8M0_cpu",
    "test_castlike_FLOAT16_to_FLOAT8E4M3FN_cpu",
    "test_string_split_no_delimiter_cpu",
}
UNUSUAL_ATTRIBUTES = ("test_flexattention_scaled_cpu", "test_groupedmatmul_transB_nonzero_2_cpu")
RANDOM = ("bernoulli", "random", "training_dropout")


class Suite(onnx.backend.test.BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, rtol, atol, **options):
        """ONNX's own limits, some of which are 0, widened to a few roundings of the result's type."""
        assert len(outputs) == len(ref_outputs)
        for want, got in zip(ref_outputs, outputs, strict=True):
            eps = {"float16": 2**-10, "bfloat16": 2**-7}.get(
                want.dtype.name, 2**-23 * (want.dtype.kind == "f")
            )
            super().assert_similar_outputs([want], [got], max(rtol, 2 * eps), max(atol, 4 * eps), **options)


def test_a_sample_of_onnx_node_tests_is_right_or_refused(monkeypatch):
    monkeypatch.setattr(onnx_backend, "is_compatible", lambda *_: True)  # so that the refusal is seen
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
        suite = Suite(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    names = unittest.defaultTestLoader.getTestCaseNames(suite)
    names = [name for name in names if name.endswith("_cpu") and not any(word in name for word in RANDOM)]
    refused = {}
    for name in [*random.Random(0).sample(names, SAMPLE), *UNUSUAL_ATTRIBUTES]:
        try:
            getattr(suite(name), name)()
        except apollo_tvm.ModelError as error:
            refused[name] = str(error)
    assert set(refused) == REFUSED, refused


def test_inputs_go_by_position_or_name_and_results_too():
    model = onnx_text(
        "(float[n] x, float[n] z) => (float[n] sum, float[n] neg)", "sum = Add(x, z) neg = Neg(z)"
    )
    x, z = normal(3), normal(3, seed=1)
    prepared = onnx_backend.prepare(model, layers=1)
    assert_close(tuple(prepared.run([x, z])), [x + z, -z])
    assert_close(prepared.run({"z": z, "x": x})["neg"], -z)
    assert_close(onnx_backend.run_model(model, [x, z])[0], x + z)


def test_one_node_runs_in_the_opset_given():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), normal(2, 3, 4)
    for opset, axes in ((11, (1, 2)), (None, 2)):
        (y,) = onnx_backend.run_node(node, [x], opset_version=opset)
        assert_close(y, np.exp(x) / np.exp(x).sum(axes, keepdims=True))


def test_what_is_compatible():
    good, bad = (onnx_text("(float[2, 2] x) => (float[] y)", f"y = {name}(x)") for name in ("Neg", "Det"))
    assert onnx_backend.is_compatible(good) and not onnx_backend.is_compatible(bad)
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")
    with pytest.raises(ValueError, match="device must be one of"):
        onnx_backend.prepare(good, "TPU")
