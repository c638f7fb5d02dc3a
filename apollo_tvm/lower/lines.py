"""Take top-k and running totals out of TVM's hands where the target has kernels for them."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax, te, tirx

from apollo_tvm.mdh.lines import Lines
from apollo_tvm.plan.describe import describe_lines
from apollo_tvm.runtime.plan import Kernel, Launch
from apollo_tvm.schedule.function import write_kernel
from apollo_tvm.targets.target import KERNEL, Target
from relay_passes.bindings import Editor, known_shape, op_name, rewrite_bindings
from relay_passes.expr.index import Size, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import Buffer
from relay_passes.expr.term import find
from relay_passes.nodes import LARGEST, PRODUCT, SMALLEST, SUM, WalkNode
from relay_passes.operations import Tensors, read_signature
from relay_passes.refusal import Refusal

_SCANS = {"cumsum": SUM, "cumprod": PRODUCT}
_KEY_TYPES = {  # the float whose bits a key has, and its own type
    **dict.fromkeys(("float16", "float32"), ("float32", "int32")),
    "float64": ("float64", "int64"),
}


def ClaimLines(target: Target) -> tvm.transform.Pass:
    """Before: `y = topk(x, k, axis)`. After: the call of a `WalkNode`.

    TVM keeps 64-bit keys, which leave no room for a position.
    """

    def claim(editor: Editor, variable: relax.Var, call: relax.Expr) -> relax.Expr | None:
        claimed = own(editor, variable, call)
        return _by_integer_keys(editor, variable, call) if claimed is None else claimed

    def own(editor: Editor, variable: relax.Var, call: relax.Expr) -> relax.Expr | None:
        name = op_name(call)
        if name not in ("topk", *_SCANS):
            return None
        x, tensors = call.args[0], Tensors()
        if (
            isinstance(read_signature([x], tensors), Refusal)
            or not tensors.shape(x)
            or tensors.buffer(x).size.value == 0
        ):
            return None
        axis = None if call.attrs.axis is None else int(call.attrs.axis) % x.ty.ndim
        op = _SCANS.get(name) or (LARGEST if call.attrs.largest else SMALLEST)
        if not target.walks(op):
            return None
        if name in _SCANS:
            if call.attrs.exclusive or dtype_of(variable) == "bool":
                return None
            return WalkNode(op, x, axis).call(variable.ty)
        if (
            axis is None
            or dtype_of(x) not in ("float32", "int32")
            or tensors.shape(x)[axis].interval[1] < call.attrs.k
        ):
            return None
        shape = list(x.ty.shape.values)
        if call.attrs.k > 0:
            shape[axis] = call.attrs.k
        types = [relax.TensorType(shape, dtype) for dtype in (dtype_of(x), "int64")]
        both = editor.emit(WalkNode(op, x, axis).call(types), variable.name)
        values, positions = (editor.emit(both[n], f"{variable.name}/{n}") for n in range(2))
        positions = (
            positions if str(call.attrs.dtype) == "int64" else relax.op.astype(positions, call.attrs.dtype)
        )
        return _asked_for(call, values, positions)

    return tvm.transform.module_pass(lambda module, _: rewrite_bindings(module, claim), 0, "ClaimLines")


def _asked_for(top_k: relax.Call, values: relax.Expr, positions: relax.Expr) -> relax.Expr:
    return {"values": values, "indices": positions}.get(
        str(top_k.attrs.ret_type), relax.Tuple([values, positions])
    )


def _by_integer_keys(editor: Editor, variable: relax.Var, call: relax.Expr) -> relax.Expr | None:
    """A NaN would leave TVM's sort in disorder, so it sorts integers that rank as in our own kernel."""
    if op_name(call) not in ("topk", "sort", "argsort") or not known_shape(x := call.args[0]):
        return None
    if dtype_of(x) not in _KEY_TYPES:
        return None
    (wide, dtype), attrs = _KEY_TYPES[dtype_of(x)], call.attrs

    def sort_keys(values: te.Tensor) -> te.Tensor:
        def key(*i: Any) -> Any:
            number = values(*i).astype(wide)
            bits, highest = tirx.reinterpret(dtype, number), tirx.max_value(dtype)
            return tirx.Select(tirx.isnan(number), highest, tirx.Select(bits < 0, -(bits & highest), bits))

        return te.compute(values.shape, key, "keys")

    keys = editor.emit(editor.builder.call_te(sort_keys, x), f"{variable.name}/keys")
    if op_name(call) == "argsort":
        return relax.Call(call.op, [keys], attrs)
    if op_name(call) == "sort":
        order = editor.emit(relax.op.argsort(keys, attrs.axis, attrs.descending), f"{variable.name}/order")
        return relax.op.gather_elements(x, order, attrs.axis % x.ty.ndim)
    positions = editor.emit(
        relax.op.topk(keys, attrs.k, attrs.axis, "indices", attrs.largest, attrs.dtype), f"{variable.name}/1"
    )
    return _asked_for(call, relax.op.gather_elements(x, positions, attrs.axis % x.ty.ndim), positions)


class LinesTable:
    """Adds a kernel to `functions` for each distinct walk."""

    def __init__(self, target: Target, functions: dict[str, tirx.PrimFunc]) -> None:
        self._target, self._functions = target, functions
        self._names: dict[Lines, str] = {}

    def call(self, node: WalkNode, binding: relax.Binding, tensors: Tensors) -> tuple[relax.Binding, Kernel]:
        """The call of the kernel that replaces `binding`, and its entry in the plan."""
        x, ty = node.source, binding.var.ty
        types = list(ty.fields) if isinstance(ty, relax.TupleType) else [ty]
        lines = _read(node, [relax.Var("result", each) for each in types], tensors)
        sizes = find([lines.outer, lines.length, lines.inner, lines.count], Size)
        if lines not in self._names:
            name = self._names[lines] = f"lines_{len(self._functions)}"
            function = write_kernel(
                lambda writer: self._target.write_lines(writer, lines),
                self._target.writer,
                sizes,
                [lines.source, *lines.results],
            )
            self._functions[name] = function.with_attr({"global_symbol": name, KERNEL: True})
        call = relax.call_dps_packed(self._names[lines], [*(size.variable for size in sizes), x], types)
        launch = Launch(len(sizes), (lines.source.dtype,), tuple(each.dtype for each in lines.results))
        labels = tensors.name(tensors.buffer(x)), str(binding.var.name)
        return relax.VarBinding(binding.var, call), describe_lines(self._names[lines], launch, lines, *labels)


def _read(node: WalkNode, results: list[relax.Var], tensors: Tensors) -> Lines:
    op, x, axis = node.op, node.source, node.axis or 0
    shape = tensors.shape(results[0] if node.axis is None else x)
    source, *written = (
        Buffer(f"tensor{n}", dtype_of(each), product(tensors.shape(each)))
        for n, each in enumerate([x, *results])
    )
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    return Lines(op, source, tuple(written), outer, shape[axis], inner, tensors.shape(results[0])[axis])
