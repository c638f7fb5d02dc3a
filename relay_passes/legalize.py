"""Turn operators into `call_tir`s of one loop nest each."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from relay_passes.bindings import (
    Editor,
    called_function,
    is_constant,
    known_shape,
    module_bindings,
    op_name,
    rewrite_bindings,
)
from relay_passes.expr.parse import dtype_of
from relay_passes.gradients import LEGALIZERS
from relay_passes.operations import OPERATOR, Tensors, all_buffers, read_signature, read_stages
from relay_passes.primitive import Primitive, innermost, is_extreme, loop_nests
from relay_passes.refusal import Refusal
from relay_passes.scopes import one_at_a_time


def Legalize() -> tvm.transform.Pass:
    """Legalize with TVM, then open each function of several stages into one call per stage.

    Before: `y = avg_pool2d(x)`
    After:  `p = call_tir(pad, x); s = call_tir(sum, p); y = call_tir(divide, s)`

    A user's TE compute is opened in the same way.
    """
    return tvm.transform.module_pass(lambda module, _: legalize(module), 0, "Legalize")


@one_at_a_time()
def legalize(module: tvm.IRModule) -> tvm.IRModule:
    module = rewrite_bindings(module, _hide_scalars)
    module = relax.transform.LegalizeOps(_remembering(module))(module)
    module = rewrite_bindings(module, open_stages)
    return relax.transform.DeadCodeElimination()(module)


def _remembering(module: tvm.IRModule) -> dict[str, Any]:
    """The legalizers, each of which writes a function once for all the layers that call it alike."""
    written: dict[int, list[tuple[Any, relax.Call]]] = {}

    def legalized(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        write: Any = _MENDED.get(call.op.name) or call.op.get_attr("FLegalize")
        tensors = [x for x in call.args if isinstance(x, relax.Var) and known_shape(x) is not None]
        shapes = [x for x in call.args if isinstance(x, relax.ShapeExpr)]
        if len(set(tensors)) + len(shapes) < len(call.args):  # the code may depend on a constant's values
            return write(builder, call)
        key = tvm_ffi.convert([call.op, call.attrs, [each.ty for each in call.args], call.ty])
        alike = written.setdefault(tvm_ffi.structural_hash(key), [])
        for other, made in alike:
            if tvm_ffi.structural_equal(key, other):
                operands = [*tensors, *list(made.args[1].fields)[len(tensors) :]]
                return relax.Call(made.op, [made.args[0], relax.Tuple(operands)], made.attrs, made.ty_args)
        made = write(builder, call)
        operands = list(made.args[1].fields) if op_name(made) == "call_tir" and len(made.args) == 2 else []
        takes_them = (
            operands and len(operands) >= len(tensors) and all(map(relax.Expr.same_as, operands, tensors))
        )
        if takes_them and all(map(tvm.ir.is_prim_expr, operands[len(tensors) :])):
            alike.append((key, made))
        return made

    calls = [each.value for each in module_bindings(module) if op_name(each.value)]
    # TVM would call ours even where it lacks the shapes to call its own.
    plain = {call.op for call in calls} - {
        call.op for call in calls if not all(map(_has_shape, [call, *call.args]))
    }
    return _MENDED | {each.name: legalized for each in plain if each.get_attr("FLegalize")}


def _has_shape(value: relax.Expr) -> bool:
    return isinstance(value, relax.ShapeExpr) or known_shape(value) is not None


def _hide_scalars(editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
    """TVM would bake a scalar into the TIR and fold `x * 0` to 0, even for NaN.

    The vision operators keep theirs, since they ignore a limit that is no constant.
    """
    name = op_name(value)
    if (
        not name
        or name.startswith("vision.")
        or not any(is_constant(a) and a.ty.ndim == 0 for a in value.args)
    ):
        return None
    arguments = [editor.emit(a, "scalar") if is_constant(a) and a.ty.ndim == 0 else a for a in value.args]
    return relax.Call(value.op, arguments, value.attrs, value.ty_args)


def _take(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's own warns that it does not check indices, which is untrue of our kernels."""
    if call.attrs.mode != "fast" or not isinstance(call.args[1].ty, relax.TensorType):
        return call.op.get_attr("FLegalize")(builder, call)
    axis = int(call.attrs.axis or 0) % call.args[0].ty.ndim

    def take(data: Any, indices: Any) -> Any:
        end = axis + len(indices.shape)
        shape = [*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]]
        return tvm.te.compute(shape, lambda *i: data(*i[:axis], indices(*i[axis:end]), *i[end:]), "take")

    return builder.call_te(take, *call.args)


def _slice_scatter(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's own reads past the new elements, and then throws away what it read."""
    axis = int(call.attrs.axis) % call.args[0].ty.ndim

    def slice_scatter(whole: Any, new: Any, bounds: Any) -> Any:
        start, end = (tirx.max(tirx.Select(n < 0, n + whole.shape[axis], n), 0) for n in list(bounds)[:2])

        def element(*i: Any) -> Any:
            offset, step = i[axis] - start, bounds[2]
            hit = tirx.all(offset >= 0, i[axis] < end, offset % step == 0, offset // step < new.shape[axis])
            return tirx.if_then_else(hit, new(*i[:axis], offset // step, *i[axis + 1 :]), whole(*i))

        return tvm.te.compute(whole.shape, element, "slice_scatter")

    bounds = relax.ShapeExpr([each.astype("int64") for each in call.args[2:]])
    return builder.call_te(slice_scatter, *call.args[:2], bounds)


_MENDED = {"relax.take": _take, "relax.slice_scatter": _slice_scatter, **LEGALIZERS}


def open_stages(editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
    """For `rewrite_bindings`: turn the call of a function of several loop nests into one call for each."""
    if isinstance(value, relax.TupleGetItem) and isinstance(editor.resolve(value.tuple_value), relax.Tuple):
        return editor.resolve(value.tuple_value).fields[value.index]
    function = called_function(editor.module, value)
    if function is None:
        return None
    arguments = [editor.resolve(argument) for argument in value.args[1].fields]
    types = list(variable.ty.fields) if isinstance(variable.ty, relax.TupleType) else [variable.ty]
    results = [relax.Var("result", ty) for ty in types]
    signature = read_signature([*arguments, *results], Tensors())
    stages = signature if isinstance(signature, Refusal) else read_stages(function, signature)
    outputs = list(function.params)[len(arguments) :]
    if isinstance(stages, Refusal) or not {*outputs} <= {target for target, _ in stages}:
        return None
    if len(stages) == 1:
        return relax.call_tir(value.args[0], arguments, types)
    tensors = dict(zip(function.params, [*arguments, *results], strict=True))
    sizes = _size_arguments(tensors)
    name = re.sub(r"\d+$", "", value.args[0].name_hint)
    for nest, (target, _) in zip(loop_nests(function) or (), stages, strict=True):
        named: set[Any] = set()  # more than the primitive loads: it drops the reads of an empty tensor
        tvm_ffi.structural_walk(nest, (tirx.Var, named.add))
        named.discard(target)
        reads = [each for each in all_buffers(function) if each in named and tirx.is_buffer_var(each)]
        if _feeds_only(target, "max", function, stages):
            nest = _pad_with_infinity(nest)
        stage = _stage_function(
            nest, [*reads, *sizes, target], f"{name}.{innermost(nest)[1].block.name_hint}"
        )
        shape = tvm_ffi.structural_map(list(target.shape), (tirx.Var, lambda n: sizes.get(n, n)))
        call = relax.call_tir(
            editor.builder.add_func(stage, f"{name}_stage"),
            [*(tensors[read] for read in reads), *sizes.values()],
            tensors[target].ty if target in tensors else relax.TensorType(list(shape), dtype_of(target)),
        )
        tensors[target] = editor.emit(call, f"{variable.name}/{target.name}")
    fields = [tensors[output] for output in outputs]
    return relax.Tuple(fields) if isinstance(variable.ty, relax.TupleType) else fields[0]


def _size_arguments(tensors: Mapping[Any, Any]) -> dict[Any, Any]:
    """The caller's expression for each of a function's size variables."""
    sizes: dict[Any, Any] = {}
    for parameter, argument in tensors.items():
        if tirx.is_buffer_var(parameter):
            pairs = zip(parameter.shape, argument.ty.shape.values, strict=True)
            sizes |= {own: given for own, given in pairs if isinstance(own, tirx.Var)}
        else:
            sizes[parameter] = argument
    return sizes


def _stage_function(nest: Any, parameters: list[Any], operator: str) -> tirx.PrimFunc:
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", nest))
    attributes = {"s_tir": True, "tirx.noalias": True, OPERATOR: operator}
    return s_tir.renew_defs(tirx.PrimFunc(parameters, root).with_attr(attributes))


def _feeds_only(target: Any, op: str, function: tirx.PrimFunc, stages: list[tuple[Any, Primitive]]) -> bool:
    name = next(str(n) for n, buffer in enumerate(all_buffers(function)) if buffer.same_as(target))
    readers = [stage for _, stage in stages if any(load.buffer.name == name for load in stage.loads)]
    return bool(readers) and all([fold.op for fold in stage.folds] == [op] for stage in readers)


def _pad_with_infinity(nest: Any) -> Any:
    """TVM pads a max-pool with the lowest finite number, which would beat a real -inf."""

    def widen(number: tirx.FloatImm) -> tirx.FloatImm:
        return tirx.FloatImm(dtype_of(number), -math.inf) if is_extreme(number, "max") else number

    return tvm_ffi.structural_map(nest, (tirx.FloatImm, widen))
