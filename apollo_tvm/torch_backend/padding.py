"""Find the input that `skip_padding` names, in Dynamo's graph and then in AOTAutograd's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from apollo_tvm.errors import InputError
from apollo_tvm.options import Options


def mask_position(module: Any, examples: Sequence[Any], name: str | None) -> int | None:
    """Among the inputs of Dynamo's graph. A break may leave graphs without the mask, which need no change.

    An input is known by the last word of its source, such as `L['features']['attention_mask']`.
    """
    if name is None:
        return None
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in examples):
        raise InputError("skip_padding is for inference: call the model under torch.no_grad()")
    sources = [getattr(each, "_dynamo_source", None) for each in module.graph.find_nodes(op="placeholder")]
    words = [re.findall(r"\w+", each.name)[-1] if each else "" for each in sources]
    if name in words:
        return words.index(name)
    if any("attention" in str(each.target) or "softmax" in str(each.target) for each in module.graph.nodes):
        given = (x for x, each in zip(words, examples, strict=True) if type(each) is torch.Tensor)
        raise InputError(f"skip_padding names {name!r}, but the inputs are {', '.join(dict.fromkeys(given))}")
    return None


def options_for(graph: Any, position: int | None, options: Options) -> Options:
    """With the mask's name in AOTAutograd's graph. Its rows can be packed only if we run every product."""
    inputs = {
        getattr(x.meta.get("desc"), "idx", None): x.name for x in graph.graph.find_nodes(op="placeholder")
    }
    if position is None or position not in inputs:
        return replace(options, skip_padding=None)
    return replace(options, skip_padding=inputs[position], library="never")
