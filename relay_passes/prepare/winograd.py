"""Large 3×3 convolutions by Winograd's F(2×2, 3×3): 16 products for four results, in place of 36.

Larger tiles save more, but lose a digit, and spread a NaN beyond the results that it belongs in.
The transforms subtract samples, so an infinite or huge one can give NaN where the direct sum gives none.
A result that is not finite is therefore summed again, directly.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from relay_passes.bindings import (
    Editor,
    array_of,
    as_constant,
    is_constant,
    known_shape,
    op_name,
    rewrite_bindings,
)
from relay_passes.expr.index import Index
from relay_passes.expr.parse import RESUMMED, SUMMED, Parser, Unreadable, dtype_of
from relay_passes.prepare.channels_last import CHANNEL_AXIS, IMAGE_CHANNEL_AXIS

LEAST_CHANNELS = 32  # below this, the transforms cost what the products save
LEAST_TILES = 32  # below this, loading 16/9 as many weights does
SMALL_IMAGE = 7  # below this side a batch's tiles do not count, since LLVM would unroll them all

# Four samples d become d0 - d2, d1 + d2, d1 - d2 and d1 - d3, and three taps become these.
_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [-0.5, 0.5, -0.5], [0, 0, 1]], np.float32)


def Winograd(typical_sizes: Callable[[tvm.IRModule], dict[Any, Index]]) -> tvm.transform.Pass:
    """Before: `y = conv2d(x, w)`, with a constant 3×3 filter and a stride of 1
    After:  `v = differences(x); m = v @ transformed_w; y = sums(m)`, with a batch of 16 matmuls
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        parser = Parser(typical_sizes(module), {})
        return rewrite_bindings(
            module,
            lambda editor, variable, call: _rewrite(editor, variable, call) if _pays(call, parser) else None,
        )

    return tvm.transform.module_pass(run, 0, "Winograd")


def _pays(call: relax.Expr, parser: Parser) -> bool:
    if op_name(call) != "nn.conv2d" or not is_constant(call.args[1]) or known_shape(call) is None:
        return False
    attrs, (kernels, channels, *taps) = call.attrs, call.args[1].value.shape
    try:
        batch, _, *lengths = map(parser.index, call.ty.shape.values)
    except Unreadable:
        return False
    sides = [length.hint for length in lengths]
    return bool(
        (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) == ("NCHW", "OIHW", "NCHW")
        and [*taps, *map(int, attrs.strides), *map(int, attrs.dilation), attrs.groups]
        == [3, 3, 1, 1, 1, 1, 1]
        and dtype_of(call) == dtype_of(call.args[1]) == "float32"
        and min(kernels, channels) >= LEAST_CHANNELS
        and min(sides) > 3
        and ((batch.value or 1) if min(sides) >= SMALL_IMAGE else 1)
        * np.prod([(side + 1) // 2 for side in sides])
        >= LEAST_TILES
    )


def _rewrite(editor: Editor, variable: relax.Var, call: relax.Expr) -> relax.Expr:
    batch, kernels, *sides = call.ty.shape.values
    tiles, (top, left) = [(side + 1) // 2 for side in sides], map(int, call.attrs.padding[:2])

    def differences(x: te.Tensor) -> te.Tensor:
        def element(i: Any, j: Any, n: Any, y: Any, z: Any, c: Any) -> Any:
            rows, columns = (
                [at + tirx.min(k, 1), at + tirx.max(k, 2)] for at, k in ((2 * y - top, i), (2 * z - left, j))
            )
            first, second = (
                _sample(x, n, c, r, columns[0]) + _sign(j == 1) * _sample(x, n, c, r, columns[1])
                for r in rows
            )
            return first + _sign(i == 1) * second

        return te.compute([4, 4, batch, *tiles, x.shape[1]], element, "differences")

    def products(v: te.Tensor, w: te.Tensor) -> te.Tensor:
        c = te.reduce_axis((0, v.shape[-1]), "c")
        return te.compute(
            [*v.shape[:-1], kernels], lambda i, j, n, y, z, k: te.sum(v[i, j, n, y, z, c] * w[i, j, c, k], c)
        )

    def sums(m: te.Tensor, x: te.Tensor, w: te.Tensor) -> te.Tensor:
        def element(n: Any, k: Any, y: Any, z: Any) -> Any:
            at = {
                (i, j): m[y % 2 + i, z % 2 + j, n, y // 2, z // 2, k]
                for i, j in itertools.product(range(3), repeat=2)
            }
            a, b, c = (at[i, 0] + _sign(z % 2 == 0) * (at[i, 1] + at[i, 2]) for i in range(3))
            row, column, channel = (
                tirx.call_pure_extern("int64", SUMMED, f"s{axis}", w.shape[axis]) for axis in range(3)
            )
            direct = _sample(x, n, channel, y + row - top, z + column - left) * w[row, column, channel, k]
            return tirx.call_pure_extern("float32", RESUMMED, a + _sign(y % 2 == 0) * (b + c), direct)

        return te.compute([batch, kernels, *sides], element, "sums")

    taps = as_constant(array_of(call.args[1]).transpose(2, 3, 1, 0))
    weights = np.kron(_FILTER, _FILTER) @ array_of(taps).reshape(9, -1)
    filters = as_constant(weights.reshape(4, 4, -1, int(kernels)))
    v = editor.emit(
        editor.builder.call_te(differences, call.args[0], primfunc_attrs={IMAGE_CHANNEL_AXIS: 1}),
        f"{variable.name}/differences",
    )
    m = editor.emit(editor.builder.call_te(products, v, filters), f"{variable.name}/products")
    return editor.builder.call_te(sums, m, call.args[0], taps, primfunc_attrs={CHANNEL_AXIS: 1})


def _sample(x: te.Tensor, n: Any, c: Any, row: Any, column: Any) -> Any:
    inside = tirx.all(row >= 0, row < x.shape[2], column >= 0, column < x.shape[3])
    return tirx.if_then_else(inside, x[n, c, row, column], tirx.FloatImm("float32", 0))


def _sign(positive: Any) -> Any:
    return tirx.Select(positive, tirx.FloatImm("float32", 1), tirx.FloatImm("float32", -1))
