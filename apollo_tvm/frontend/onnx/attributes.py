"""Check a node's attributes before it is converted. Kernels trust them, as they trust their shapes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx

from apollo_tvm.frontend.onnx.functions import domain_of

MICROSOFT_DOMAIN = "com.microsoft"
_WINDOW = "auto_pad kernel_shape pads strides"
_ATTENTION = "num_heads scale mask_filter_value unidirectional"
_RECURRENT = "activations activation_alpha activation_beta clip direction hidden_size"
# ONNX has no schemas of ONNX Runtime's operators. These are the attributes that our converters follow.
_FOLLOWED = {
    "Attention": f"{_ATTENTION} qkv_hidden_sizes rotary_embedding_dim",
    "QAttention": _ATTENTION,
    "MultiHeadAttention": _ATTENTION,
    "GroupQueryAttention": "num_heads kv_num_heads scale softcap local_window_size do_rotary "
    "rotary_interleaved smooth_softmax q_norm_epsilon k_norm_epsilon qk_norm_epsilon",
    "RotaryEmbedding": "num_heads rotary_embedding_dim interleaved",
    "DynamicQuantizeLSTM": f"{_RECURRENT} input_forget",
    "EmbedLayerNormalization": "epsilon mask_index_type",
    **dict.fromkeys(
        ("QEmbedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), "epsilon"
    ),
    "SimplifiedLayerNormalization": "axis epsilon stash_type",
    "FusedConv": f"{_WINDOW} dilations group activation activation_params",
    "FusedGemm": "alpha beta transA transB activation activation_alpha activation_beta activation_gamma",
    "FusedMatMul": "alpha transA transB transBatchA transBatchB",
    "QGemm": "alpha transA transB",
    "MatMulNBits": "K N bits block_size accuracy_level",
    "GatherBlockQuantized": "bits block_size gather_axis quantize_axis",
    "GridSample": "align_corners mode padding_mode",
    "Pad": "mode",
    "Trilu": "upper",
    "QLinearAveragePool": f"{_WINDOW} ceil_mode count_include_pad channels_last",
    "QLinearGlobalAveragePool": "channels_last",
    "QLinearSoftmax": "axis opset",
    **dict.fromkeys(("QLinearLeakyRelu", "QuickGelu"), "alpha"),
    **dict.fromkeys(("QLinearConcat", "QuantizeLinear", "DequantizeLinear"), "axis"),
}
# Each of these asks for nothing at this value, and for something that we lack at any other.
_IDLE: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("Attention", "QAttention"), {"do_rotary": 0, "past_present_share_buffer": 0}),
    "GroupQueryAttention": {"causal": 1, "k_quant_type": b"NONE", "v_quant_type": b"NONE"}
    | dict.fromkeys(("kv_cache_bit_width", "qk_output", "sliding_window_cache"), 0),
    "RotaryEmbedding": {"is_packed_batching": 0, "scale": 1},
    "MatMulNBits": {"weight_prepacked": 0},
}

_LEAST = {
    **dict.fromkeys(("strides", "dilations", "kernel_shape", "pooled_shape", "qkv_hidden_sizes"), 1),
    **dict.fromkeys("group num_groups blocksize hidden_size kv_num_heads q_num_heads size K N".split(), 1),
    **dict.fromkeys("output_height output_width sample_size num_outputs num_scan_inputs p".split(), 1),
    **dict.fromkeys("pads output_padding output_shape split batch_dims num_heads".split(), 0),
    **dict.fromkeys(("rotary_embedding_dim", "clip"), 0),
}
_FLAGS = frozenset(
    "align_corners allowzero antialias batch_axis ceil_mode channels_last count_include_pad detect_negative "
    "detect_positive do_rotary exclude_outside exclusive fmod input_forget interleaved inverse is_causal "
    "keepdims largest layout linear_before_reset new_axis noop_with_empty_axes onesided reverse "
    "rotary_interleaved scan_input_directions scan_output_directions select_last_index sorted storage_order "
    "time_axis training_mode transBatchA transBatchB unidirectional upper".split()
)
_WORDS = {
    "auto_pad": "NOTSET VALID SAME_UPPER SAME_LOWER",
    "approximate": "none tanh",
    "direction": "forward reverse bidirectional",
    "BitShift.direction": "LEFT RIGHT",
    "padding_mode": "zeros border reflection",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "RoiAlign.coordinate_transformation_mode": "half_pixel output_half_pixel",
    "RoiAlign.mode": "avg max",
    "DepthToSpace.mode": "DCR CRD",
    "SpaceToDepth.mode": "DCR CRD",
    "GridSample.mode": "linear bilinear nearest cubic bicubic",
    "Pad.mode": "constant reflect edge wrap",
    "TensorScatter.mode": "linear circular",
}
_PER_IMAGE_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 1, "pads": 2}
# Their axes are not those of their first input, or count only for some operands.
_OWN_AXES = frozenset(
    "ConcatFromSequence DequantizeLinear Flatten OneHot QLinearConcat QuantizeLinear Unsqueeze".split()
)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """Lists are tuples. An empty one, which TVM refuses, says no more than a missing one."""
    given = (each for each in node.attribute if not each.ref_attr_name)
    values = {each.name: onnx.helper.get_attribute_value(each) for each in given}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if v != []}


def check_attributes(node: onnx.NodeProto, opsets: Mapping[str, int], rank: int) -> None:
    """Raises a `ValueError` for one that is unknown or impossible. `rank` is the first input's, or -1."""
    attrs = attributes_of(node)
    if onnx.defs.has(node.op_type, domain := domain_of(node)):
        _check_against_schema(node, opsets.get(domain, 1))
    else:
        _check_that_all_are_followed(node.op_type, attrs)
    for name, value in attrs.items():
        _check_value(node.op_type, name, value)
    if rank >= 0:
        _check_against_rank(node.op_type, attrs, rank)


def _check_against_schema(node: onnx.NodeProto, opset: int) -> None:
    """ONNX Runtime's optimizer writes some operators into files whose opset is older than they are."""
    versions = range(opset, max(opset, onnx.defs.onnx_opset_version()) + 1)
    name, domain = node.op_type, domain_of(node)
    schema = onnx.defs.get_schema(name, next(n for n in versions if onnx.defs.has(name, n, domain)), domain)
    known: Mapping[str, Any] = schema.attributes
    kinds = onnx.AttributeProto.AttributeType
    for each in node.attribute:
        if each.name not in known:
            if not each.name.startswith("__"):  # ONNX keeps such names for tools
                raise ValueError(f"it has no attribute {each.name!r}")
        elif each.type != (wanted := int(known[each.name].type)):
            raise ValueError(
                f"its {each.name} must be of type {kinds.Name(wanted)}, not {kinds.Name(each.type)}"
            )
    given = {each.name for each in node.attribute}
    if missing := [name for name, each in known.items() if each.required and name not in given]:
        raise ValueError(f"it lacks the attribute {missing[0]!r}")


def _check_that_all_are_followed(operator: str, attrs: Mapping[str, Any]) -> None:
    for name, value in attrs.items():
        is_followed = name in _FOLLOWED.get(operator, "").split() or name.startswith("__")
        if not is_followed and value != _IDLE.get(operator, {}).get(name):
            raise ValueError(f"its {name} is not supported")


def _check_value(operator: str, name: str, value: Any) -> None:
    numbers = value if isinstance(value, tuple) else [value]
    cuts = (operator, name) == ("Pad", "pads")
    if name in _LEAST and not cuts and not min(numbers) >= _LEAST[name]:
        raise ValueError(f"its {name} must be at least {_LEAST[name]}, not {min(numbers)}")
    if name in _FLAGS and not set(numbers) <= {0, 1}:
        raise ValueError(f"its {name} must be 0 or 1, not {value}")
    words = _WORDS.get(f"{operator}.{name}", _WORDS.get(name, "")).split()
    if words and (word := value.decode(errors="replace")) not in words and (name, word) != ("auto_pad", ""):
        raise ValueError(f"its {name} must be one of {', '.join(words)}, not {word!r}")


def _check_against_rank(operator: str, attrs: Mapping[str, Any], rank: int) -> None:
    for name, count in _PER_IMAGE_AXIS.items() if operator not in ("Pad", "Col2Im") else ():
        if name in attrs and len(attrs[name]) != count * (rank - 2):
            raise ValueError(f"its {name} has {len(attrs[name])} numbers, but its input has {rank} axes")
    if operator == "Flatten" and not -rank <= attrs.get("axis", 0) <= rank:
        raise ValueError(f"its axis {attrs['axis']} lies outside an input of {rank} axes")
    for name in ("axis", "axes", "perm") if operator not in _OWN_AXES else ():
        axes = attrs.get(name, ())
        for axis in axes if isinstance(axes, tuple) else [axes]:
            if not -max(rank, 1) <= axis < max(rank, 1):
                raise ValueError(f"its axis {axis} lies outside an input of {rank} axes")
