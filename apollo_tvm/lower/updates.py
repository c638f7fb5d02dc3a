"""Update a tensor that the caller gives up in place, so that an update costs what it writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax, te, tirx

from apollo_tvm.frontend.ops.updates import APPENDS, WRITES_ALONG
from apollo_tvm.lower.scatter import scatter_in_place
from apollo_tvm.targets.target import Target
from relay_passes.bindings import (
    Editor,
    called_function,
    entry_functions,
    op_name,
    rewrite_bindings,
)
from relay_passes.effects import AFTER, CALLED_BY_MODEL, REMEMBER, UPDATED, donations
from relay_passes.expr.parse import BELOW, PUT
from relay_passes.operations import Operation, Tensors, read_operation


def UpdateInPlace(target: Target) -> tvm.transform.Pass:
    """Before: `s = sum(x); y = written_at(x, new, start)`, where `x` is donated to the result `y`
    After:  `s = sum(x); w = after(x, s); part = put(w, new, start); y = updated(w, part)`

    `put` is a primitive with the shape of `new`, so it fuses with what computes that.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        functions = (function for _, function in entry_functions(module) if donations(function))
        earlier = {update: first for each in functions for update, first in _updates(module, each)}
        is_state = any(CALLED_BY_MODEL in function.attrs for _, function in entry_functions(module))

        def rewrite(editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
            if variable not in earlier:
                return None
            base, *operands = _operands(value)
            is_scatter = op_name(value) == "scatter_nd"
            # A start is checked where it is computed, which must be over before anything is written.
            waits = not is_scatter and _depends_on_data(operands[1], editor)
            first = [*earlier[variable], *operands[1:2] * waits]
            if is_state and (is_scatter or APPENDS not in editor.module[value.args[0]].attrs):
                first.append(editor.emit(_remembered(editor, value), f"{variable.name}/kept"))
            if first:
                base = editor.emit(_same(AFTER, base, *first), f"{variable.name}/before")
            part = scatter_in_place(value, base, target) if is_scatter else _put(editor, value, base)
            return None if part is None else _same(UPDATED, base, editor.emit(part, f"{variable.name}/part"))

        return rewrite_bindings(module, rewrite) if earlier else module

    return tvm.transform.module_pass(run, 0, "UpdateInPlace")


def _remembered(editor: Editor, update: relax.Call) -> relax.Expr:
    """The call by which `runtime/c/undo.c` keeps the old rows, in case the model's call fails later."""
    if op_name(update) == "scatter_nd":
        (base, where, _), axis, rows = _operands(update), -1, 1
    else:
        (base, new, where), (axis, step) = (
            _operands(update),
            editor.module[update.args[0]].attrs[WRITES_ALONG],
        )
        rows = (new.ty.shape.values[int(axis)] - 1) * int(step) + 1
    numbers = map(relax.prim_value, (int(axis), rows))
    return relax.call_pure_packed(REMEMBER, *numbers, base, where, ty_args=relax.ShapeType([]))


def _depends_on_data(tensor: relax.Expr, editor: Editor) -> bool:
    value = editor.values.get(tensor, tensor)
    return not all(map(tvm.ir.is_prim_expr, relax.analysis.free_vars(value)))


def _same(name: str, base: relax.Expr, *others: relax.Expr) -> relax.Expr:
    return relax.call_pure_packed(name, base, *others, ty_args=base.ty)


def _operands(update: relax.Call) -> list[relax.Expr]:
    return list(update.args if op_name(update) == "scatter_nd" else update.args[1].fields[:3])


def _updates(module: tvm.IRModule, function: relax.Function) -> Iterator[tuple[relax.Var, list[relax.Var]]]:
    """Those that lead from a donated parameter to its result, each with the readers that must come first."""
    bindings = {each.var: each for block in function.body.blocks for each in block.bindings}
    order = {variable: n for n, variable in enumerate(bindings)}
    readers: dict[relax.Expr, list[relax.Var]] = defaultdict(list)
    for variable, binding in bindings.items():
        for source in relax.analysis.free_vars(binding.value):
            readers[source].append(variable)
    returned = function.body.body
    results = list(getattr(bindings[returned].value if returned in bindings else returned, "fields", ()))

    def is_update(binding: relax.Binding) -> bool:
        if op_name(binding.value) == "scatter_nd":
            return True
        callee = called_function(module, binding.value)
        return (
            callee is not None
            and WRITES_ALONG in callee.attrs
            and binding.var.ty == _operands(binding.value)[0].ty
            and isinstance(read_operation(module, binding, Tensors()), Operation)
        )

    def is_earlier_copy(reader: relax.Var, update: relax.Var) -> bool:
        """Not the tensor itself under another name, nor a call that may keep it."""
        name, has_shape = op_name(bindings[reader].value), isinstance(reader.ty, relax.TensorType)
        computes = name == "call_tir" or (name and bindings[reader].value.op.get_attr("FLegalize"))
        return order[reader] < order[update] and has_shape and bool(computes)

    for number, parameter in donations(function).items() if results else ():
        chain, update = [], results[number]
        while update in bindings and is_update(bindings[update]):
            base, *others = _operands(bindings[update].value)
            first = [reader for reader in readers[base] if not reader.same_as(update)]
            if base in {*results, *others} or not all(is_earlier_copy(each, update) for each in first):
                break
            chain.append((update, first))
            update = base
        if update.same_as(parameter):
            yield from chain


def _put(editor: Editor, update: relax.Call, base: relax.Expr) -> relax.Expr:
    axis, step = map(int, editor.module[update.args[0]].attrs[WRITES_ALONG])

    def put(old: te.Tensor, rows: te.Tensor, first: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            limit = old.shape[axis] - (rows.shape[axis] - 1) * step
            start = tirx.call_pure_extern("int64", BELOW, first(*i[: first.ndim]), limit)
            place = old(*i[:axis], start + i[axis] * step, *i[axis + 1 :])
            return tirx.call_pure_extern(rows.dtype, PUT, place, rows(*i))

        return te.compute(rows.shape, element, PUT)

    return editor.builder.call_te(put, base, *_operands(update)[1:])
