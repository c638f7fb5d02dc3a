"""Multiply quantized tensors as integers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tvm
from tvm import relax, te, tirx, topi
from tvm.relax import Expr
from tvm.relax import op as R

from relay_passes.bindings import (
    Editor,
    array_of,
    as_constant,
    is_known,
    module_bindings,
    op_name,
    operands_of,
    rewrite_bindings,
)
from relay_passes.decoding import BYTES
from relay_passes.effects import exposed_variables
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.ranges import SMALL_WEIGHT
from relay_passes.prepare.channels_last import WIDE_GROUP
from relay_passes.prepare.levels import Levels, levels_of, times, widens_bytes

_CONVOLUTIONS = {"nn.conv1d": R.nn.conv1d, "nn.conv2d": R.nn.conv2d, "nn.conv3d": R.nn.conv3d}
ActivationType = Callable[[int], str | None]
WORD = 4  # bytes that one instruction multiplies and adds
LARGEST_LEVEL = 383  # of a byte less a zero point of either sign


def IntegerProducts(activation_type: ActivationType, multiplies_pairs: bool) -> tvm.transform.Pass:
    """Before: `y = ((x - zx) * sx) @ ((w - zw) * sw)`
    After:  `y = (x @ v - zx * sum(v)) * (sx * sw)`, where the constant `v` is `w - zw`

    A factor that does not vary along the depth leaves the sum. The same serves convolutions.
    `x` is moved by 128 if that makes it of the `activation_type` for the largest weight.
    If the target `multiplies_pairs`, two activations, such as queries and keys, meet as 16-bit integers.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        calls = (each.value for each in module_bindings(module))
        if not any(map(widens_bytes, calls)) or exposed_variables(module):  # operands would be read later
            return module
        streamed = _scores_in_floats(module)

        def rewrite(editor: Editor, variable: relax.Var, call: relax.Expr) -> relax.Expr | None:
            if op_name(call) not in ("matmul", *_CONVOLUTIONS):
                return None
            if not isinstance(call.ty, relax.TensorType) or call.ty.dtype is None:
                return None
            wanted = dtype_of(call) in ("float32", "int32") and dtype_of(call.args[0]) == dtype_of(call)
            weight = levels_of(editor, call.args[1]) if wanted else None
            if weight is None or (x := levels_of(editor, call.args[0])) is None:
                return None
            if is_known(weight.tensor):
                return _integer_product(editor, call, x, weight, activation_type)
            pays = multiplies_pairs and variable not in streamed
            return _product_of_activations(editor, call, x, weight) if pays else None

        return relax.transform.DeadCodeElimination()(rewrite_bindings(module, rewrite))

    return tvm.transform.module_pass(run, 0, "IntegerProducts")


def _integer_product(
    editor: Editor, call: relax.Call, x: Levels, weight: Levels, activation_type: ActivationType
) -> Expr | None:
    rank, is_matmul = weight.tensor.ty.ndim, op_name(call) == "matmul"
    depth = (-2,) if is_matmul else tuple(range(1 - rank, 0))
    if is_matmul:
        suits = min(rank, x.tensor.ty.ndim) >= 2 and not x.varies_along(-1)
    else:
        layouts = call.attrs.data_layout[:2], call.attrs.kernel_layout[:2], call.attrs.out_layout[:2]
        suits = layouts == ("NC", "OI", "NC") and x.is_per_tensor
    fixed = weight.zero is None or is_known(weight.zero)
    if not (suits and fixed) or any(map(weight.varies_along, depth)) or dtype_of(x.tensor) == "int32":
        return None
    zero = 0 if weight.zero is None else array_of(weight.zero).astype("int16")
    values = array_of(weight.tensor).astype("int16") - zero
    if not values.size or np.abs(values).sum(depth, "int64").max() * LARGEST_LEVEL >= 2**31:
        return None
    dense = is_matmul or call.attrs.groups == 1
    best_type = activation_type(int(np.abs(values).max())) if dense else None
    if extra := _taps_to_fill_words(call, values) if best_type and not is_matmul else 0:
        values = np.pad(values, [*[(0, 0)] * (rank - 1), (0, extra)])
    x, narrow = _as_type(editor, x, best_type), _narrowest(values, weight.tensor, zero, dense)
    sums, scale = values.sum(depth, "int32", keepdims=True), weight.scale
    if is_matmul:
        total = R.matmul(x.tensor, narrow, "int32")
    else:  # the filter's first axis is the result's second
        along = [-1, *[1] * (rank - 2)]
        total, x = _convolution(editor, call, x, narrow, extra)
        sums = sums.reshape(along)
        if scale is not None and scale.ty.ndim:
            scale = (
                as_constant(array_of(scale).reshape(along)) if is_known(scale) else R.reshape(scale, along)
            )
    if x.zero is not None and not (is_known(x.zero) and not array_of(x.zero).any()):
        total = R.subtract(total, times(editor, x.zero, as_constant(sums)))
    return _scaled(total, dtype_of(call), times(editor, x.scale, scale))


def _scores_in_floats(module: tvm.IRModule) -> set[Expr]:
    """The products whose exponentials meet the next one unquantized. A stream needs them in floats."""
    found, plain, raised = set[Expr](), dict[Expr, set[Expr]](), dict[Expr, set[Expr]]()
    for binding in module_bindings(module):
        variable, name = binding.var, op_name(binding.value)
        operands = operands_of(binding.value) if name else [binding.value]
        before, after = (set[Expr]().union(*(each.get(x, ()) for x in operands)) for each in (plain, raised))
        dtype = str(getattr(variable.ty, "dtype", None))
        if name in ("matmul", *_CONVOLUTIONS):
            found |= after
            before, after = {variable} if dtype == "float32" else set(), set()
        plain[variable] = before
        raised[variable] = before if name == "exp" else set() if dtype in BYTES else after
    return found


def _product_of_activations(editor: Editor, call: relax.Call, left: Levels, right: Levels) -> Expr | None:
    """A sum of floats needs a fixed depth, since one of integers might overflow over an open one."""
    if op_name(call) != "matmul" or any(
        x.tensor.ty.ndim < 2 or dtype_of(x.tensor) not in BYTES for x in (left, right)
    ):
        return None
    depth = left.tensor.ty.shape.values[-1]
    is_short = isinstance(depth, tirx.IntImm) and depth.value * LARGEST_LEVEL**2 < 2**31
    if not (is_short or dtype_of(call) == "int32") or left.varies_along(-1) or right.varies_along(-2):
        return None

    def centred(x: Levels) -> Expr:
        wide = R.astype(x.tensor, "int32")
        return R.astype(wide if x.zero is None else R.subtract(wide, x.zero), "int16")

    total = R.matmul(centred(left), centred(right), "int32")
    return _scaled(total, dtype_of(call), times(editor, left.scale, right.scale))


def _scaled(total: Expr, dtype: str, scale: Expr | None) -> Expr:
    total = total if dtype == "int32" else R.astype(total, dtype)
    return total if scale is None else R.multiply(total, scale)


def _taps_to_fill_words(call: relax.Call, values: np.ndarray) -> int:
    """A filter of few channels runs along its image's lines. Taps of 0 let it read whole words in place."""
    channels, taps = values.shape[1], values.shape[-1]
    is_copied = any(map(int, call.attrs.padding)) and int(call.attrs.dilation[-1]) == 1
    is_narrow = channels < WIDE_GROUP and -128 <= values.min() <= values.max() <= 127
    return -taps % WORD if is_copied and is_narrow and 3 * (-taps % WORD) <= taps else 0


def _narrowest(values: np.ndarray, stored: Expr, zero: np.ndarray | int, dense: bool) -> Expr:
    if dense and np.abs(values).max() <= SMALL_WEIGHT:  # the bounds change nothing, but let a schedule know
        return R.clip(as_constant(values.astype("int8")), -SMALL_WEIGHT, SMALL_WEIGHT)
    if -128 <= values.min() <= values.max() <= 127:
        return as_constant(values.astype("int8"))
    if dtype_of(stored) == "int32":
        return as_constant(values)
    return R.subtract(R.astype(stored, "int16"), as_constant(np.asarray(zero, "int16")))


def _as_type(editor: Editor, x: Levels, dtype: str | None) -> Levels:
    if dtype in (None, dtype_of(x.tensor)):
        return x
    shift = np.array(128 if dtype == "uint8" else -128, "int32")
    moved = editor.emit(R.astype(R.add(R.astype(x.tensor, "int32"), as_constant(shift)), dtype), "moved")
    if x.zero is None or is_known(x.zero):
        return Levels(moved, as_constant(shift + (0 if x.zero is None else array_of(x.zero))), x.scale)
    zero_dtype = dtype if x.zero_dtype == dtype_of(x.tensor) else None
    return Levels(moved, editor.emit(R.add(x.zero, as_constant(shift)), "zero"), x.scale, zero_dtype)


def _convolution(
    editor: Editor, call: relax.Call, x: Levels, weight: Expr, extra: int
) -> tuple[Expr, Levels]:
    """With what is left to correct. An image is padded with its zero point, also for `extra` taps."""
    attrs, image = call.attrs, x.tensor
    padding, limits = list(map(int, attrs.padding)), np.iinfo(dtype_of(image))
    padding[-1] += extra
    if any(padding) and x.zero is not None:
        fill = array_of(x.zero).item() if is_known(x.zero) else None
        if fill is None and x.zero_dtype == dtype_of(image):
            image, padding = _padded(editor, image, padding, x.zero), [0] * len(padding)
        elif fill is None or not limits.min <= fill <= limits.max:
            image, x = R.subtract(R.astype(image, "int32"), x.zero), Levels(image, None, x.scale)
        elif fill:
            half = len(padding) // 2
            sides = zip(padding[:half], padding[half:], strict=True)
            widths = [0] * 4 + [n for pair in sides for n in pair]
            image, padding = R.nn.pad(image, widths, "constant", fill), [0] * len(padding)
    strides, dilation = (list(map(int, each)) for each in (attrs.strides, attrs.dilation))
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    convolve = _CONVOLUTIONS[str(op_name(call))]
    return convolve(image, weight, strides, padding, dilation, int(attrs.groups), *layouts, "int32"), x


def _padded(editor: Editor, image: Expr, padding: list[int], zero: Expr) -> Expr:
    """With a zero point that each call works out."""
    rank = len(padding) // 2

    def pad(x: te.Tensor, fill: te.Tensor) -> te.Tensor:
        return topi.nn.pad(x, [0, 0, *padding[:rank]], [0, 0, *padding[rank:]], fill().astype(x.dtype), "pad")

    return editor.emit(editor.builder.call_te(pad, image, editor.emit(R.reshape(zero, []), "zero")), "padded")
