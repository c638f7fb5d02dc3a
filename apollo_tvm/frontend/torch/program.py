"""An ExportedProgram's inputs, weights and results, around its converted graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch.export.graph_signature import InputKind, OutputKind
from tvm import relax, tirx

from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.frontend.sizes.lengths import shape_expr
from apollo_tvm.frontend.torch.graph import GraphConverter, decompositions, dtype_name, require_condition
from apollo_tvm.frontend.torch.symbols import Symbols, conditions
from apollo_tvm.frontend.torch.traced import expression
from apollo_tvm.runtime.signature import Dimension, Input, Signature
from relay_passes.expr.index import Index, Size, as_index
from relay_passes.scopes import function_scope


def import_program(
    program: Any, examples: Any, shapes: Mapping[str, Sequence[int]] | None
) -> tuple[tvm.IRModule, Signature]:
    assumed, names = conditions(program), input_names(program)
    program = program.run_decompositions(decompositions())
    _refuse_mutation(program)
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    given = {name: spec.arg.name for name, spec in zip(names, specs, strict=True)}
    if sizes := [name for name, node in given.items() if isinstance(traced[node], torch.SymInt)]:
        raise ModelError(f"input {sizes[0]!r} is a dynamic integer; only tensors can be inputs")
    tensors = {name: traced[node] for name, node in given.items() if isinstance(traced[node], torch.Tensor)}
    signature, symbols = _signature(tensors, examples, shapes)
    parameters = [
        relax.Var(name, relax.TensorType(shape_expr(list(map(symbols.index, x.shape))), dtype_name(x.dtype)))
        for name, x in tensors.items()
    ]
    values = traced | weights(program) | {given[variable.name]: variable for variable in parameters}
    builder = relax.BlockBuilder()
    try:
        with function_scope(builder, "main", parameters):
            with builder.dataflow():
                named = _results(builder, symbols, program, values, assumed)
                fields = list(named.values())
                output = builder.emit_output(relax.Tuple(fields) if len(fields) > 1 else fields[0])
            builder.emit_func_output(output)
    except (ModelError, InputError, NotImplementedError):
        builder._end_block()  # or TVM logs a warning about it after our message
        raise
    return builder.get(), Signature(signature.inputs, tuple(named))


def _results(
    builder: relax.BlockBuilder, symbols: Symbols, program: Any, values: Mapping[str, Any], assumed: list[Any]
) -> dict[str, relax.Expr]:
    results = GraphConverter(builder, symbols).convert(program.graph, values)
    for condition in assumed:
        if condition.free_symbols <= symbols.lengths.keys():
            require_condition(builder, symbols, condition)
    pairs = zip(_paths(program.call_spec.out_spec, ""), results, strict=True)
    named = {_output_name(path): result for path, result in pairs if result is not None}
    if not named:
        raise ModelError("the model returns no tensors")
    return named


def weights(program: Any) -> dict[str, Any]:
    """By the name of their placeholders."""
    stored = {**program.constants, **program.state_dict}
    found = {
        spec.arg.name: stored[spec.target] for spec in program.graph_signature.input_specs if spec.target
    }
    for name, tensor in found.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout is not torch.strided:
            raise ModelError(f"the weight {name!r} is not a dense tensor with data")
    return {name: tensor.detach() for name, tensor in found.items()}


def input_names(program: Any) -> list[str]:
    """One for each leaf of the arguments: a list `xs` gives `xs.0` and `xs.1`."""
    positional, named = program.call_spec.in_spec.children()
    declared = program.module_call_graph[0].signature.forward_arg_names or []
    count = positional.num_children
    names = declared[:count] if len(declared) >= count else [f"input{n}" for n in range(count)]
    pairs = zip([*names, *named.context], [*positional.children(), *named.children()], strict=True)
    return [path for name, spec in pairs for path in _paths(spec, name)]


def _paths(spec: Any, prefix: str) -> Iterator[str]:
    if spec.is_leaf():
        yield prefix
        return
    keys = getattr(spec.context, "_fields", spec.context)
    if not isinstance(keys, list | tuple) or not spec.num_children == len(set(map(str, keys))) == len(keys):
        keys = range(spec.num_children)
    for key, child in zip(keys, spec.children(), strict=True):
        yield from _paths(child, f"{prefix}.{key}" if prefix else str(key))


def _output_name(path: str) -> str:
    return path if path and not path[0].isdigit() else f"output{path or 0}"


def _refuse_mutation(program: Any) -> None:
    specs = program.graph_signature.output_specs
    if any(spec.kind is OutputKind.TOKEN for spec in specs):
        calls = (node.args[1] for node in program.graph.nodes if str(node.target) == "with_effects")
        raise ModelError(f"operators with side effects: {', '.join(dict.fromkeys(map(str, calls)))}")
    changed = [spec for spec in specs if spec.kind is not OutputKind.USER_OUTPUT]
    if changed:
        names = ", ".join(repr(spec.target) for spec in changed[:3]) + ", …" * (len(changed) > 3)
        buffers = any(spec.kind is OutputKind.BUFFER_MUTATION for spec in changed)
        advice = "; if it is in training mode, call .eval()" if buffers else "; have it work on a clone"
        raise ModelError(f"the model changes {names} in place, which a compiled model cannot{advice}")


def _signature(
    tensors: Mapping[str, Any], examples: Any, shapes: Mapping[str, Sequence[int]] | None
) -> tuple[Signature, Symbols]:
    """A dynamic dimension is named after the first axis that has it."""
    labels: dict[Any, str] = {}
    for name, tensor in tensors.items():
        for axis, size in enumerate(map(expression, tensor.shape)):
            if size.is_Symbol:
                labels.setdefault(size, f"{name}[{axis}]")

    def described(symbols: Symbols) -> Signature:
        def dimension(length: Index) -> Dimension:
            return str(length) if length.value is None else length.value

        inputs = (
            Input(name, dtype_name(x.dtype), tuple(dimension(symbols.index(size)) for size in x.shape))
            for name, x in tensors.items()
        )
        return Signature(tuple(inputs), ())

    lengths = {size: Size(tirx.Var(label, "int64")).index for size, label in labels.items()}
    fixed = described(Symbols(lengths)).fixed(examples, shapes)
    for tensor, each in zip(tensors.values(), fixed.inputs, strict=True):
        for size, length in zip(map(expression, tensor.shape), each.shape or (), strict=True):
            if size.is_Symbol and isinstance(length, int):
                lengths[size] = as_index(length)
    # Checked again, because fixing a dimension also fixes those derived from it.
    return described(Symbols(lengths)).fixed(examples, shapes), Symbols(lengths)
