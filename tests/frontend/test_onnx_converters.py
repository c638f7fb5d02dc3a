"""Every operator, with generated attributes, types and open dimensions, against ONNX Runtime."""

import pytest

from apollo_tvm.frontend.onnx.importer import _TVM_OPERATORS
from apollo_tvm.frontend.onnx.ops import CONVERTERS
from devtools.fuzz.findings import REFUSED, RIGHT
from devtools.fuzz.node_trial import NodeCase
from devtools.fuzz.nodes import NODES

# TVM's converters were wrong for these seeds.
FOUND = {
    "AffineGrid": [1, 5],
    "Clip": [8],
    "ConvTranspose": [1, 2, 3],
    "Einsum": [4, 5],
    "Gemm": [8],
    "GridSample": [2],
    "LpPool": [4],
    "MaxPool": [17],
    "MaxUnpool": [1, 2],
    "PRelu": [8],
    "ReduceL1": [3],
    "ReduceMean": [2],
    "Resize": range(1, 13),
    "RoiAlign": [1, 8],
    "Scatter": [4],
    "ScatterElements": [7, 12],
    "ScatterND": [3],
    "Shrink": [1],
    "Sign": [8],
    "Split": [2],
    "TopK": [6],
    "com.microsoft.Attention": [1, 2],
}


@pytest.mark.parametrize("operator", NODES)
def test_an_operator_is_right_or_refused_by_name(operator):
    verdict = NodeCase(operator, 0).attempt()
    assert verdict == RIGHT or str(verdict).startswith(f"{REFUSED}: cannot import {operator} "), verdict


@pytest.mark.parametrize("operator", FOUND)
def test_what_tvm_got_wrong_is_right(operator):
    verdicts = [NodeCase(operator, seed).attempt() for seed in FOUND[operator]]
    assert verdicts == [RIGHT] * len(verdicts)


def test_no_borrowed_converter_goes_untested():
    without_tensor_attributes = ("Sequence", "Optional", "CastLike", "Constant")
    tested = {name.rpartition(".")[2] for name in NODES} | set(CONVERTERS) | {"AllClassNMS"}
    borrowed = _TVM_OPERATORS - tested
    assert not [name for name in borrowed if not any(word in name for word in without_tensor_attributes)]
