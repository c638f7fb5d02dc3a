"""What is refused for its attributes alone, and so can be listed even when its inputs are not known."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx

Attributes = Mapping[str, Any]
_Rule = tuple[str, Callable[[Attributes, int], Any]]
_OLD_BROADCAST: _Rule = "broadcasting along an axis, from before opset 7,", lambda attrs, _: "axis" in attrs
_BLOCKED: _Rule = "blocked quantization", lambda attrs, _: attrs.get("block_size")
_ANY: _Rule = "the operator", lambda *_: True
_RULES: dict[str, _Rule] = {
    **dict.fromkeys("Add And Div Equal Greater Less Mul Or Sub Xor".split(), _OLD_BROADCAST),
    **dict.fromkeys(("NonMaxSuppression", "AllClassNMS"), _ANY),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _BLOCKED),
    "RoiAlign": ("mode max", lambda attrs, _: attrs.get("mode") == b"max"),
    "Scan": ("its batch axis, from before opset 9,", lambda _, opset: opset < 9),
}


def refusal_of(node: onnx.NodeProto, opset: int) -> str | None:
    if node.op_type not in _RULES:
        return None
    what, applies = _RULES[node.op_type]
    attrs = {
        each.name: onnx.helper.get_attribute_value(each) for each in node.attribute if not each.ref_attr_name
    }
    return f"{what} is not supported" if applies(attrs, opset) else None
