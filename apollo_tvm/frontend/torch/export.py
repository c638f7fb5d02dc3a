"""Trace a module for its example inputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from apollo_tvm.errors import InputError, ModelError


def export_module(module: Any, examples: Any, shapes: Mapping[str, Sequence[int]] | None) -> Any:
    if examples is None:
        raise InputError("a torch module needs example_inputs, in order or by name, to be traced with")
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("a TorchScript module cannot be traced; give the module that it was made from")
    module = getattr(module, "_orig_mod", module)  # from under torch.compile
    examples = [examples] if hasattr(examples, "shape") else examples
    args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    forward = inspect.signature(module.forward)
    try:
        bound = forward.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the examples do not fit {type(module).__name__}.forward: {error}") from error
    order = [name for name in forward.parameters if name in kwargs]  # that of positional calls, later
    names = list(bound.arguments)[: len(args)]
    given = dict(shapes or {})
    args = tuple(
        _example(x, given.pop(names[n], None) if n < len(names) else None) for n, x in enumerate(args)
    )
    kwargs = {
        name: _example(kwargs[name], given.pop(name, None)) for name in dict.fromkeys([*order, *kwargs])
    }
    if given:
        raise InputError(f"there is a shape but no example for {min(given)!r}")
    try:
        with torch.no_grad():
            return torch.export.export(module, args, kwargs, strict=False)
    except Exception as error:  # tracing runs the user's own code, which may raise anything
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = "; give use_cache=False among the examples" * ("Cache" in reason)
        raise ModelError(f"torch.export cannot trace {type(module).__name__}: {reason}{advice}") from error


def _example(value: Any, shape: Sequence[int] | None) -> Any:
    """Fresh tensors, because torch would take one tensor given twice for one input."""

    def fresh(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            if not hasattr(torch, leaf.dtype.name):
                raise InputError(f"torch has no dtype {leaf.dtype.name}")
            return torch.zeros(leaf.shape if shape is None else shape, dtype=getattr(torch, leaf.dtype.name))
        if isinstance(leaf, torch.Tensor):
            return leaf.new_zeros(leaf.shape if shape is None else shape)
        return leaf

    return tree_map(fresh, value)
