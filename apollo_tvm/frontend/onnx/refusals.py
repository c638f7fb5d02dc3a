"""What is refused for its attributes alone, and so can be listed even when its inputs are not known."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx

from apollo_tvm.frontend.onnx.attributes import attributes_of
from apollo_tvm.frontend.onnx.functions import domain_of
from apollo_tvm.frontend.onnx.node import named_type
from relay_passes.expr.parse import VALUE_TYPES

Attributes = Mapping[str, Any]
_Rule = tuple[str, Callable[[Attributes, int], Any]]
_OLD_BROADCAST: _Rule = "broadcasting along an axis, from before opset 7,", lambda attrs, _: "axis" in attrs
_OTHER_REDUCTION: _Rule = (
    "a reduction other than add, mul, min and max",
    lambda attrs, _: attrs.get("reduction", b"none") not in (b"none", b"add", b"mul", b"min", b"max"),
)
_RULES: dict[str, _Rule] = {
    **dict.fromkeys("Add And Div Equal Greater Less Mul Or Pow Sub Xor".split(), _OLD_BROADCAST),
    "BatchNormalization": ("spatial=0", lambda attrs, _: attrs.get("spatial") == 0),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _OTHER_REDUCTION),
    "AveragePool": (  # ONNX and ONNX Runtime count the last window differently
        "ceil_mode with count_include_pad and dilations",
        lambda a, _: a.get("ceil_mode") and a.get("count_include_pad") and max(a.get("dilations") or [1]) > 1,
    ),
    "RoiAlign": ("mode max", lambda attrs, _: attrs.get("mode") == b"max"),
    "Scan": ("its batch axis, from before opset 9,", lambda _, opset: opset < 9),
}
_CASTS = {
    code: f"{'text' if name == 'object' else name} is not supported"
    for code in onnx.helper.get_all_tensor_dtypes()
    if (name := named_type(code)) not in VALUE_TYPES
}


def refusal_of(node: onnx.NodeProto, opset: int) -> str | None:
    if node.op_type not in (*_RULES, "Cast") or domain_of(node):
        return None
    attrs = attributes_of(node)
    if node.op_type == "Cast":
        return _CASTS.get(attrs.get("to", 0))
    what, applies = _RULES[node.op_type]
    return f"{what} is not supported" if applies(attrs, opset) else None
