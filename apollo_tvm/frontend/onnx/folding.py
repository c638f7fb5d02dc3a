"""Evaluate the nodes that shapes are computed with, while the results are small."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from apollo_tvm.frontend.onnx.size_arithmetic import (
    DIVISIONS,
    SIZE_OPERATORS,
    NotNegative,
    is_symbolic,
    plain_if_fixed,
    run_node,
    run_on_sizes,
)
from apollo_tvm.frontend.sizes.lengths import shape_of
from relay_passes.bindings import is_constant, known_shape
from relay_passes.expr.index import product

SMALL = 1024  # elements; larger constants are left to Simplify
BROADCASTING = frozenset(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max "
    "Min Mod Mul Or Pow Sub Where Xor".split()
)
_FOLDED = SIZE_OPERATORS | frozenset(
    "And CastLike Ceil Clip Constant ConstantOfShape Floor Not Or Pow Range Reciprocal ReduceMax ReduceMin "
    "Sqrt Xor".split()
)


def evaluate(
    node: onnx.NodeProto,
    values: Mapping[str, Any],
    sizes: Mapping[Any, np.ndarray],
    opset: int,
    not_negative: NotNegative,
) -> list[np.ndarray] | None:
    """The node's results, as numbers or as symbolic sizes; None if it has to run."""
    if node.op_type in ("Shape", "Size"):
        return _measure(node, values[node.input[0]])
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return [onnx.numpy_helper.to_array(node.attribute[0].t)]
    if node.op_type == "Constant" and node.attribute[0].name == "sparse_value":
        raise NotImplementedError("sparse tensors are not supported")
    if node.op_type not in _FOLDED:
        return None
    given = {name: values[name] for name in node.input if name}
    arrays = {name: sizes[value] if value in sizes else _small_array(value) for name, value in given.items()}
    if any(array is None for array in arrays.values()):
        return None
    if _elements(node.op_type, [arrays[name] for name in node.input if name]) > SMALL:
        return None
    if node.op_type in DIVISIONS and any(each == 0 for each in arrays[node.input[1]].flat):
        return None
    if not any(map(is_symbolic, arrays.values())):
        return run_node(node, arrays, opset)
    return run_on_sizes(node, arrays, opset, not_negative) if node.op_type in SIZE_OPERATORS else None


def _measure(node: onnx.NodeProto, value: Any) -> list[np.ndarray] | None:
    if known_shape(value) is None:
        return None
    attrs, shape = {each.name: each.i for each in node.attribute}, shape_of(value)
    lengths = product(shape) if node.op_type == "Size" else shape[attrs.get("start", 0) : attrs.get("end")]
    return [plain_if_fixed(np.array(lengths, object))]


def _small_array(value: Any) -> Any:
    return value.value.numpy() if is_constant(value) and math.prod(value.value.shape) <= SMALL else None


def _elements(operator: str, arrays: Sequence[np.ndarray]) -> float:
    """How many the operators that make much from little would produce."""
    if operator in ("ConstantOfShape", "Expand", "Range") and any(map(is_symbolic, arrays)):
        return math.inf
    if operator == "ConstantOfShape":
        return math.prod(arrays[0].tolist())
    if operator == "Expand":
        return math.prod(broadcast_shape(arrays[0].shape, arrays[1].tolist()))
    if operator == "Range":
        start, stop, step = (float(array.item()) for array in arrays)
        return (stop - start) / step if step else math.inf
    if operator == "Concat":
        return sum(array.size for array in arrays)
    return math.prod(broadcast_shape(*(array.shape for array in arrays))) if operator in BROADCASTING else 0


def broadcast_shape(*shapes: Sequence[int]) -> list[int]:
    """NumPy's own refuses a shape that no array could have."""
    rank = max(map(len, shapes))
    result = []
    for lengths in zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True):
        if len(others := set(lengths) - {1}) > 1 or min(lengths) < 0:
            raise ValueError(
                f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
            )
        result.append(others.pop() if others else 1)
    return result
