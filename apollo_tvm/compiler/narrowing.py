"""The `weights` option: store large float32 weights in fewer bits, and widen them where they are read."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.compiler.formulas import follows_a_formula
from apollo_tvm.frontend.ops.nibbles import in_nibbles, unpacked
from relay_passes.bindings import Editor, array_of, as_constant, is_constant, op_name, rewrite_bindings
from relay_passes.deferred import Deferred
from relay_passes.expr.parse import CHECKED, dtype_of
from relay_passes.prepare.tied_weights import LARGE, table_of

BLOCK = 32
Widen = Callable[[Editor], Expr]


def NarrowWeights(kind: str) -> tvm.transform.Pass:
    """Narrow the learned weights of matmuls, of ungrouped convolutions and of embedding tables."""

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        narrowed = cache(lambda weight, depth: _narrowed(array_of(weight), depth, kind))

        def rewrite(editor: Editor, _: relax.Var, call: Expr) -> Expr | None:
            weight, depth = _weight_of(call)
            if (
                not is_constant(weight)
                or dtype_of(weight) != "float32"
                or math.prod(weight.value.shape) < LARGE
            ):
                return None
            if (widen := narrowed(weight, depth)) is None:
                return None
            wide = editor.emit(widen(editor), "weight")

            def replaced(each: Expr) -> Expr:
                if isinstance(each, relax.Tuple):
                    return relax.Tuple(list(map(replaced, each.fields)))
                return wide if each.same_as(weight) else each

            return relax.Call(call.op, list(map(replaced, call.args)), call.attrs, call.ty_args)

        return rewrite_bindings(module, rewrite)

    return tvm.transform.module_pass(run, 0, "NarrowWeights")


def _weight_of(call: Expr) -> tuple[Any, tuple[int, ...]]:
    """With the axes that share a scale. The first of them is cut into blocks."""
    name = op_name(call) or ""
    if name == "matmul" and call.args[1].ty.ndim >= 2:
        return call.args[1], (call.args[1].ty.ndim - 2,)
    if name in ("nn.conv1d", "nn.conv2d", "nn.conv3d") and call.attrs.groups == 1:
        return call.args[1], tuple(n for n, letter in enumerate(call.attrs.kernel_layout) if letter != "O")
    tied = name == "permute_dims" and call.args[0].ty.ndim == 2  # any other is folded by now
    return call.args[0] if tied else table_of(call), (1,)


def _narrowed(array: np.ndarray, depth: tuple[int, ...], kind: str) -> Widen | None:
    """None for one that was not learned, or that the type cannot hold. A parameter is checked later."""
    most = float(np.finfo("float16").max if kind == "float16" else np.finfo("float32").max / 2)
    if isinstance(array, Deferred):
        if not array.is_learned:
            return None
        array = _checked(
            array, most, f"weights={kind!r} cannot hold a weight that is NaN or beyond {most:.5g}"
        )
    elif follows_a_formula(array) or not max(array.max(), -array.min()) <= most:
        return None
    if kind == "float16":
        halves = as_constant(array.astype("float16"))
        return lambda _: R.astype(halves, "float32")
    if kind == "int4" and array.shape[depth[0]] % BLOCK == 0:
        return _in_blocks(array, depth[0])
    scale = np.abs(array).max(depth, keepdims=True) / 127
    levels, scales = as_constant(_steps(array, scale, 127).astype("int8")), as_constant(scale)
    return lambda _: R.multiply(R.astype(levels, "float32"), scales)


def _checked(array: Any, limit: float, complaint: str) -> Any:
    """The same values, but the function that prepares them fails on NaN or on one beyond the limit."""

    def check(values: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            fits = tirx.abs(values(*i)) <= tirx.const(limit, "float32")
            return tirx.call_pure_extern("float32", CHECKED, values(*i), fits, complaint)

        return te.compute(values.shape, element, CHECKED)

    return Deferred(
        relax.TensorType(array.shape, "float32"), lambda builder, x: builder.call_te(check, x), [array]
    )


def _in_blocks(array: np.ndarray, axis: int) -> Widen:
    """Each block's 16 levels span its values and 0."""
    shape = array.shape
    blocks = array.reshape(*shape[:axis], -1, BLOCK, *shape[axis + 1 :])
    low = np.minimum(blocks.min(axis + 1, keepdims=True), 0)
    high = np.maximum(blocks.max(axis + 1, keepdims=True), 0)
    scale = (high - low) / 15
    zero = _steps(-low, scale, 15)
    levels = in_nibbles((_steps(blocks, scale, 15) + zero).clip(0, 15), axis + 1)
    scales, zeros = as_constant(scale), as_constant(zero.astype("uint8"))

    def widen(editor: Editor) -> Expr:
        steps = R.subtract(
            editor.emit(unpacked(editor.builder, levels, 4, axis + 1), "levels"), R.astype(zeros, "int32")
        )
        return R.reshape(R.multiply(R.astype(steps, "float32"), scales), shape)

    return widen


def _steps(values: np.ndarray, scale: np.ndarray, most: int) -> np.ndarray:
    return np.rint(values / (scale + (scale == 0))).clip(-most, most)
