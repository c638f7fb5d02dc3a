"""A micro-graph as a Relax function, for users' passes to see: writing one, and reading it back."""

from __future__ import annotations

import json
from collections.abc import Sequence

import tvm
from tvm import relax

from relay_passes.classify import Kind
from relay_passes.expr.index import Index, Size
from relay_passes.expr.parse import Parser, parse_size
from relay_passes.expr.term import find
from relay_passes.operations import Operation, Tensors, is_inline, read_operation
from relay_passes.partition import MicroGraph
from relay_passes.refusal import Refusal

MICRO_GRAPH = "apollo.micro_graph"


def outline(builder: relax.BlockBuilder, group: MicroGraph, tensors: Tensors) -> list[relax.Binding]:
    """Move a micro-graph into a function of its own, and return the bindings that call it."""
    local: dict[relax.Expr, relax.Expr] = {}
    arguments: list[relax.Expr] = []
    made = {operation.binding.var for operation in group.operations}
    bindings = []
    for operation in group.operations:
        call = operation.binding.value
        for operand in call.args[1].fields:
            if not is_inline(operand) and operand not in made and operand not in local:
                local[operand] = relax.Var(getattr(operand, "name", "weight"), operand.ty)
                arguments.append(operand)
        operands = [local.get(operand, operand) for operand in call.args[1].fields]
        local[operation.binding.var] = relax.Var(tensors.name(operation.result), operation.binding.var.ty)
        call = relax.call_tir(call.args[0], operands, call.ty_args[0])
        bindings.append(relax.VarBinding(local[operation.binding.var], call))
    parameters = [local[argument] for argument in arguments]
    refusals = [group.refusals.get(tensors.buffer(argument)) for argument in arguments]
    if sizes := _size_variables(group.operations, tensors):
        parameters.insert(0, relax.Var("sizes", relax.ShapeType(sizes)))
        arguments.insert(0, relax.ShapeExpr(sizes))
    results = [tensors.tensor(buffer) for buffer in group.outputs]
    body = relax.SeqExpr([relax.DataflowBlock(bindings)], relax.Tuple([local[result] for result in results]))
    record = {
        "kind": group.kind.value,
        "result": tensors.name(group.outputs[0]),  # or TVM would share equal functions, and their names
        "rules": list(group.rules),
        "shared": [n for n, each in enumerate(group.operations) if each.result in group.shared],
        "refusals": [refusal and [refusal.code, refusal.detail] for refusal in refusals],
    }
    result_type = relax.TupleType([result.ty for result in results])
    function = relax.Function(parameters, body, result_type)
    function = function.with_attr({"Primitive": True, MICRO_GRAPH: json.dumps(record)})
    function = relax.utils.copy_with_new_vars(builder.normalize(function))
    whole = relax.DataflowVar("fused", result_type)
    name = builder.add_func(function, "micro_graph")
    picks = (relax.VarBinding(result, relax.TupleGetItem(whole, n)) for n, result in enumerate(results))
    return [relax.VarBinding(whole, relax.Call(name, arguments)), *picks]


def _size_variables(operations: Sequence[Operation], tensors: Tensors) -> list[tvm.tirx.Var]:
    sizes: list[Index] = []
    for operation in operations:
        for operand in (*operation.binding.value.args[1].fields, operation.binding.var):
            sizes += [parse_size(operand)] if tvm.ir.is_prim_expr(operand) else tensors.shape(operand)
    return [size.variable for size in find(sizes, Size)]


def read_micro_graphs(
    module: tvm.IRModule, bindings: Sequence[relax.Binding], tensors: Tensors
) -> list[MicroGraph]:
    """The micro-graphs that `bindings` call, over the buffers of the caller's tensors."""
    picks: dict[relax.Var, list[relax.Var]] = {}
    for binding in bindings:
        if isinstance(binding.value, relax.TupleGetItem):
            picks.setdefault(binding.value.tuple_value, []).append(binding.var)
    calls = [binding for binding in bindings if calls_micro_graph(module, binding.value)]
    return [_read(module, call.value, picks[call.var], tensors) for call in calls]


def calls_micro_graph(module: tvm.IRModule, value: relax.Expr) -> bool:
    is_call = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.GlobalVar)
    return is_call and MICRO_GRAPH in module[value.op].attrs


def _read(
    module: tvm.IRModule, call: relax.Call, results: Sequence[relax.Var], tensors: Tensors
) -> MicroGraph:
    function = module[call.op]
    inputs = []
    for parameter, argument in zip(function.params, call.args, strict=True):
        if isinstance(argument, relax.ShapeExpr):
            sizes = [Parser(tensors.sizes, {}).index(size) for size in argument.values]
            tensors.sizes.update(zip(parameter.ty.values, sizes, strict=True))
        else:
            tensors.alias(parameter, argument)
            inputs.append(tensors.buffer(argument))
    for inner, outer in zip(function.body.body.fields, results, strict=True):
        tensors.alias(inner, outer)
    operations = []
    for binding in function.body.blocks[0].bindings:
        operation = read_operation(module, binding, tensors)
        if isinstance(operation, Refusal):
            raise ValueError(f"{binding.var.name} in {call.op.name_hint} is no primitive: {operation}")
        operations.append(operation)
        tensors.names[tensors.tensor(operation.result)] = operation.name
    record = json.loads(function.attrs[MICRO_GRAPH])
    refusals = {b: Refusal(*why) for b, why in zip(inputs, record["refusals"], strict=True) if why}
    outputs = [tensors.buffer(result) for result in results]
    shared = {operations[n].result for n in record["shared"]}
    return MicroGraph(Kind(record["kind"]), operations, outputs, record["rules"], refusals, shared)
