"""Take scatters out of TVM's hands, and give each a kernel of ours."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import tvm
from tvm import relax, tirx

from apollo_tvm.lower.scatter_fallback import made_safe
from apollo_tvm.mdh.scatter import Scatter
from apollo_tvm.plan.describe import describe_scatter
from apollo_tvm.runtime.plan import Kernel, Launch
from apollo_tvm.schedule.function import write_kernel
from apollo_tvm.targets.target import ALWAYS_RUNS, KERNEL, Target
from relay_passes.bindings import Editor, is_known, op_name, rewrite_bindings
from relay_passes.expr.index import Size, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import Buffer, Constant, Load, constant, value_type
from relay_passes.expr.term import find
from relay_passes.nodes import ScatterNode
from relay_passes.operations import Operation, Tensors, read_operation, read_signature
from relay_passes.refusal import Refusal


def ClaimScatters(target: Target) -> tvm.transform.Pass:
    """Before: `y = scatter_nd(data, indices, updates, "add")`
    After:  the call of a `ScatterNode`

    Half types are summed into float32, and rounded by a cast that fuses with what reads it.
    """

    def claim(editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
        if op_name(value) not in ("scatter_nd", "scatter_elements"):
            return None
        if op_name(value) != "scatter_nd" or not _is_ours(value, target):
            return made_safe(editor, variable, value, lambda own: claim(editor, own, editor.values[own]))
        dtype = dtype_of(variable)
        wide = relax.TensorType(variable.ty.shape, value_type(dtype))
        call = ScatterNode(value.args[0], value.args[1], value.args[2], value.attrs.reduction == "add").call(
            wide
        )
        if value_type(dtype) == dtype:
            return call
        return relax.op.astype(editor.emit(call, f"{variable.name}/sum"), dtype)

    return tvm.transform.module_pass(lambda module, _: rewrite_bindings(module, claim), 0, "ClaimScatters")


def scatter_in_place(scatter: relax.Call, base: relax.Expr, target: Target) -> relax.Expr | None:
    """A kernel that only writes the updates, for a result that is given the memory of `base`."""
    dtype, reduction = dtype_of(base), str(scatter.attrs.reduction)
    if not _is_ours(scatter, target) or (reduction == "add" and value_type(dtype) != dtype):
        return None
    return ScatterNode(base, scatter.args[1], scatter.args[2], reduction == "add", is_in_place=True).call(
        base.ty
    )


def _is_ours(scatter: relax.Call, target: Target) -> bool:
    return (
        scatter.attrs.reduction in target.scatter_reductions
        and not isinstance(read_signature(list(scatter.args), Tensors()), Refusal)
        and dtype_of(scatter.args[0]) != "bool"
        and _names_axes(scatter.args[1])
    )


def InlineScatterFills() -> tvm.transform.Pass:
    """Before: `z = call_tir(zeros); y = scatter_add(z, indices, updates)`
    After:  `y = scatter_add(0, indices, updates)`
    """

    def inline(editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
        if (node := ScatterNode.of(value)) is None or (fill := _fill_of(editor, node.data)) is None:
            return None
        return replace(node, data=relax.const(fill, dtype_of(variable))).call(variable.ty)

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        return relax.transform.DeadCodeElimination()(rewrite_bindings(module, inline))

    return tvm.transform.module_pass(run, 0, "InlineScatterFills")


class ScatterTable:
    """Adds a kernel to `functions` for each distinct scatter."""

    def __init__(self, target: Target, functions: dict[str, tirx.PrimFunc]) -> None:
        self._target, self._functions = target, functions
        self._names: dict[Scatter, str] = {}

    def call(
        self, node: ScatterNode, binding: relax.Binding, tensors: Tensors
    ) -> tuple[relax.Binding, Kernel]:
        """The call of the kernel that replaces `binding`, and its entry in the plan."""
        scatter = _read(node, binding, tensors)
        schedule = self._target.schedule_scatter(scatter)
        sizes = find([scatter.count, *scatter.limits, scatter.columns], Size)
        if scatter not in self._names:
            name = self._names[scatter] = f"scatter{'_add' * scatter.adds}_{len(self._functions)}"
            function = write_kernel(
                schedule.write, self._target.writer, sizes, [*scatter.inputs, scatter.result]
            )
            self._functions[name] = function.with_attr(
                {"global_symbol": name, KERNEL: True, ALWAYS_RUNS: True}
            )
        name, operands = self._names[scatter], [node.data, node.indices, node.updates][-len(scatter.inputs) :]
        call = relax.call_dps_packed(name, [*(size.variable for size in sizes), *operands], binding.var.ty)
        labels = [tensors.name(tensors.buffer(tensor)) for tensor in (*operands, binding.var)]
        launch = Launch(len(sizes), tuple(b.dtype for b in scatter.inputs), (scatter.result.dtype,))
        return relax.VarBinding(binding.var, call), describe_scatter(name, launch, schedule, labels)


def _names_axes(indices: relax.Expr) -> bool:
    """Whether the length of an index tuple is fixed, and not 0."""
    last = list(indices.ty.shape.values)[-1:]
    return any(isinstance(length, tirx.IntImm) and length.value > 0 for length in last)


def _fill_of(editor: Editor, tensor: relax.Expr) -> np.ndarray | None:
    """The one number that a tensor holds everywhere, seen through views."""
    tensors = Tensors()
    while isinstance(tensor, relax.Var) and tensor in editor.values:
        value = editor.values[tensor]
        operation = read_operation(editor.module, relax.VarBinding(tensor, value), tensors)
        element = operation.primitive.value if isinstance(operation, Operation) else None
        if isinstance(element, Constant):
            return np.array(element.value, element.dtype)
        tensor = tensors.tensor(element.buffer) if isinstance(element, Load) else value
    if not is_known(tensor) or 0 in tensor.value.shape:
        return None
    array = tensor.value.numpy().reshape(-1)
    bits = array.view(f"uint{8 * array.itemsize}")
    return np.array(array[0], value_type(dtype_of(tensor))) if (bits == bits[0]).all() else None


def _read(node: ScatterNode, binding: relax.Binding, tensors: Tensors) -> Scatter:
    data, indices, updates = node.data, node.indices, node.updates
    *positions, depth = tensors.shape(indices)
    shape, result = tensors.shape(binding.var), tensors.buffer(binding.var)

    def anonymous(name: str, tensor: relax.Expr) -> Buffer:
        return Buffer(name, dtype_of(tensor), tensors.buffer(tensor).size)

    start = anonymous("data", data) if data.ty.ndim else constant(data.value.numpy(), result.dtype)
    return Scatter(
        None if node.is_in_place else start,
        anonymous("indices", indices),
        anonymous("updates", updates),
        anonymous("result", binding.var),
        count=product(positions),
        limits=shape[: depth.hint],
        columns=product(shape[depth.hint :]),
        adds=node.adds,
    )
