"""Arguments to call a Relax function with: the user's own, or made up from its types."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from apollo_tvm.errors import InputError
from apollo_tvm.runtime.arrays import dtype_name, is_torch
from apollo_tvm.runtime.signature import Input, format_shape
from relay_passes.bindings import known_shape
from relay_passes.expr.index import Index, as_index
from relay_passes.expr.parse import Parser, dtype_of


class CannotMakeUp(InputError):
    """A parameter's type does not say what it holds."""


def arguments_for(
    name: str,
    function: relax.Function,
    given: Sequence[Any] | Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    typical: Mapping[Any, Index],
    device: tvm.runtime.Device,
) -> list[Any]:
    """Open sizes follow what is given, then `shapes`, and are otherwise `typical`."""
    values = _by_parameter(name, function, given)
    sizes: dict[Any, Index] = {}
    for parameter in function.params:
        value = values.get(parameter)
        lengths = getattr(value, "shape", None if value is not None else shapes.get(parameter.name))
        if hasattr(value, "dtype") and isinstance(parameter.ty, relax.TensorType) and parameter.ty.dtype:
            Input(parameter.name, dtype_of(parameter), None).check_dtype(dtype_name(value))
        if isinstance(parameter.ty, relax.ShapeType) and value is not None:
            lengths = values[parameter] = tvm.runtime.ShapeTuple([int(n) for n in value])
        if lengths is not None and (declared := _lengths(parameter)) is not None:
            _bind(f"{name}'s parameter {parameter.name!r}", declared, list(map(int, lengths)), sizes)
        elif isinstance(value, int) and tvm.ir.is_prim_expr(parameter):
            sizes[parameter] = as_index(value)
    length, generator = Parser({**typical, **sizes}, {}).index, np.random.default_rng(0)
    inputs = int(function.attrs.get("num_input", len(function.params)))

    def made_up(variable: relax.Var, is_weight: bool) -> Any:
        if tvm.ir.is_prim_expr(variable):
            return 1.0 if "float" in dtype_of(variable) else length(variable).hint
        if isinstance(variable.ty, relax.TupleType):
            return [made_up(relax.Var(variable.name, field), is_weight) for field in variable.ty.fields]
        if (declared := _lengths(variable)) is None:
            raise CannotMakeUp(f"cannot make up {name}'s parameter {variable.name!r}; give example_inputs")
        shape = [length(each).hint for each in declared]
        if isinstance(variable.ty, relax.ShapeType):
            return tvm.runtime.ShapeTuple(shape)
        array = Input(variable.name, dtype_of(variable), None).made_up(shape, generator)
        shrunk = is_weight and shape and "float" in array.dtype.name  # or deep models would overflow
        return (array / math.sqrt(max(shape[-1], 1))).astype(array.dtype) if shrunk else array

    return [
        _on_device(values[p] if p in values else made_up(p, n >= inputs), device)
        for n, p in enumerate(function.params)
    ]


def _by_parameter(name: str, function: relax.Function, given: Any) -> dict[relax.Var, Any]:
    parameters = {str(each.name): each for each in function.params}
    given = [given] if hasattr(given, "shape") else given
    if not isinstance(given, Mapping):
        if len(given) > len(function.params):
            raise InputError(f"got {len(given)} inputs, but {name} takes {len(function.params)}")
        return dict(zip(function.params, given, strict=False))
    if unknown := given.keys() - parameters.keys():
        raise InputError(f"{name} has no parameter {min(unknown)!r}; it takes {', '.join(parameters)}")
    return {parameters[key]: value for key, value in given.items()}


def _lengths(variable: relax.Var) -> list[Any] | None:
    if isinstance(variable.ty, relax.ShapeType):
        return None if variable.ty.values is None else list(variable.ty.values)
    return known_shape(variable)


def _bind(what: str, declared: Sequence[Any], lengths: Sequence[int], sizes: dict[Any, Index]) -> None:
    pairs = list(zip(declared, lengths, strict=False))
    sizes |= {each: as_index(n) for each, n in pairs if isinstance(each, tirx.Var) and each not in sizes}
    expected = [Parser(sizes, {}).index(each) for each in declared]
    if len(declared) != len(lengths) or any(
        e.value not in (None, n) for e, n in zip(expected, lengths, strict=True)
    ):
        wanted = format_shape([str(each) if each.value is None else each.value for each in expected])
        raise InputError(f"{what}: expected shape {wanted}, got {format_shape(lengths)}")


def _on_device(value: Any, device: tvm.runtime.Device) -> Any:
    if is_torch(value):
        return tvm.runtime.from_dlpack(value.detach().clone().contiguous()).copyto(device)
    if isinstance(value, np.ndarray):
        return tvm.runtime.tensor(value, device)
    return [_on_device(each, device) for each in value] if type(value) in (list, tuple) else value
