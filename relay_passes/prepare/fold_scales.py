"""Fold batch norm, and any other scale for each channel, into the constant weights before it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relay_passes.bindings import (
    Editor,
    array_of,
    as_constant,
    entry_functions,
    is_constant,
    is_known,
    known_shape,
    op_name,
    rewrite_bindings,
)
from relay_passes.deferred import Deferred
from relay_passes.effects import exposed_variables
from relay_passes.expr.parse import dtype_of

_CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")


def FoldScales() -> tvm.transform.Pass:
    """Before: `y = (conv(x, w) - mean) * scale + beta`
    After:  `y = conv(x, w * scale) + (beta - mean * scale)`

    Half-precision weights are left alone, since scaling would round them again. Scales that are not known yet
    might make the weights overflow, so they become one multiply-add after the product. So do those
    of an integer product, whose result is scaled, shifted, and divided by the next scale.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        return relax.transform.DeadCodeElimination()(rewrite_bindings(module, _Folder(module).rewrite))

    return tvm.transform.module_pass(run, 0, "FoldScales")


@dataclass(frozen=True)
class _Affine:
    """`product * scale + shift`, with one scale and one shift for each channel."""

    product: relax.Call
    weight_axis: int | None
    """None for the sums of an integer product, as floats."""
    result_axis: int
    scale: np.ndarray
    shift: np.ndarray
    bounds: tuple[tuple[str, float], ...] = ()
    """The maxima and minima that follow. Only an integer product's scales are taken through them."""


class _Folder:
    def __init__(self, module: tvm.IRModule) -> None:
        self._affine: dict[relax.Var, _Affine] = {}
        self._exposed = exposed_variables(module)
        self._uses: Counter[relax.Var] = Counter()
        self._reader: dict[relax.Var, relax.Binding] = {}
        for _, function in entry_functions(module):
            self._uses.update(relax.analysis.free_vars(function.body.body))
            for binding in (binding for block in function.body.blocks for binding in block.bindings):
                used = relax.analysis.free_vars(binding.value)
                self._uses.update(used)
                self._reader |= dict.fromkeys(used, binding)

    def rewrite(self, editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
        affine = _product(value) or _integer_sums(editor, value) or self._step(value, self._affine)
        if affine is None or affine.product.args[0] in self._exposed:  # the product would be taken later
            return None
        reader = self._reader.get(variable)
        is_requantized = affine.weight_axis is None and op_name(value) == "divide"
        if not is_requantized and reader is not None and self._step(reader.value, {variable: affine}):
            self._affine[variable] = affine
            return None
        if affine.weight_axis is None:
            return _folded(affine) if is_requantized else None
        # One scale for all is as cheap in an epilogue.
        return _folded(affine) if isinstance(affine.scale, Deferred) or np.ptp(affine.scale) else None

    def _step(self, call: relax.Expr, known: dict[relax.Var, _Affine]) -> _Affine | None:
        name = op_name(call)
        if name not in ("add", "subtract", "multiply", "divide"):
            return self._bounded(call, known) if name in ("nn.relu", "maximum", "minimum") else None
        source, operand = call.args[:: -1 if name in ("add", "multiply") and call.args[1] in known else 1]
        if source not in known or self._uses[source] > 1 or not is_constant(operand) or call.ty != source.ty:
            return None
        affine = known[source]
        shape = [1] * (source.ty.ndim - operand.ty.ndim) + list(operand.value.shape)
        if any(extent != 1 for axis, extent in enumerate(shape) if axis != affine.result_axis):
            return None
        values = array_of(operand).astype(float).ravel()
        if affine.bounds and (
            name != "divide" or not is_known(operand) or values.size > 1 or not values[0] > 0
        ):
            return None
        with np.errstate(all="ignore"):
            affine = replace(affine, bounds=tuple((op, bound / values[0]) for op, bound in affine.bounds))
            if name in ("add", "subtract"):
                affine = replace(affine, shift=affine.shift + (values if name == "add" else -values))
            else:
                factor = values if name == "multiply" else 1 / values
                affine = replace(affine, scale=affine.scale * factor, shift=affine.shift * factor)
        # Further out, a folded weight might overflow or vanish where the product would not.
        scale, shift = (np.ones(1) if isinstance(x, Deferred) else x for x in (affine.scale, affine.shift))
        moderate = (scale == 0) | ((abs(scale) > 1e-15) & (abs(scale) < 1e15))
        return affine if moderate.all() and (abs(shift) < 1e30).all() else None

    def _bounded(self, call: relax.Call, known: dict[relax.Var, _Affine]) -> _Affine | None:
        source, *others = call.args
        if source not in known or self._uses[source] > 1 or known[source].weight_axis is not None:
            return None
        if not all(is_known(each) and each.ty.ndim == 0 for each in others):
            return None
        bound = (str(op_name(call)), array_of(others[0]).item()) if others else ("maximum", 0)
        return replace(known[source], bounds=(*known[source].bounds, bound))


def _product(call: relax.Expr) -> _Affine | None:
    name = op_name(call)
    if name not in (*_CONVOLUTIONS, "matmul") or not is_constant(call.args[1]) or call.ty.ndim < 1:
        return None
    weight = call.args[1]
    if {dtype_of(call), dtype_of(weight)} not in ({"float32"}, {"float64"}) or 0 in weight.value.shape:
        return None
    if name == "matmul" and weight.ty.ndim == 2:
        axes = 1, call.ty.ndim - 1
    elif name != "matmul" and (call.attrs.kernel_layout + call.attrs.out_layout).isupper():
        axes = call.attrs.kernel_layout.index("O"), call.attrs.out_layout.index("C")
    else:
        return None
    channels = weight.value.shape[axes[0]]
    return _Affine(call, *axes, np.ones(channels), np.zeros(channels))


def _integer_sums(editor: Editor, call: relax.Expr) -> _Affine | None:
    if op_name(call) != "astype" or known_shape(call) is None or dtype_of(call) != "float32":
        return None
    sums: Any = editor.values.get(call.args[0])
    product: Any = editor.values.get(sums.args[0]) if op_name(sums) == "subtract" else sums
    if op_name(product) not in (*_CONVOLUTIONS, "matmul") or product.ty != call.args[0].ty:
        return None
    if dtype_of(product) != "int32" or not call.ty.ndim:
        return None
    axis = call.ty.ndim - 1 if op_name(product) == "matmul" else product.attrs.out_layout.index("C")
    return _Affine(call, None, axis, np.ones(1), np.zeros(1))


def _folded(affine: _Affine) -> relax.Expr:
    call = affine.product

    def along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
        return values.astype(dtype_of(call)).reshape([-1] + [1] * (rank - 1 - axis))

    if isinstance(affine.scale, Deferred) or affine.weight_axis is None:
        product = relax.op.multiply(call, as_constant(along(affine.scale, affine.result_axis, call.ty.ndim)))
    else:
        weight = array_of(call.args[1])
        scaled = as_constant(weight * along(affine.scale, affine.weight_axis, weight.ndim))
        product = relax.Call(call.op, [call.args[0], scaled], call.attrs, call.ty_args)
    shift = as_constant(along(affine.shift, affine.result_axis, call.ty.ndim))
    if isinstance(affine.shift, Deferred) or affine.shift.any():
        product = relax.op.add(product, shift)
    for name, bound in affine.bounds:
        product = getattr(relax.op, name)(product, relax.const(bound, "float32"))
    return product
