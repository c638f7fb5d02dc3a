"""Convert the nodes of a functional ATen graph, and run those that need no input."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
import tvm
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves, tree_map
from tvm import relax
from tvm.relax import op as R

from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.frontend.sizes.lengths import emit_named, require, shape_expr, shape_of
from apollo_tvm.frontend.torch.bags import BAGS
from apollo_tvm.frontend.torch.borrowed import BORROWED
from apollo_tvm.frontend.torch.call import Call, Converter
from apollo_tvm.frontend.torch.checks import CHECKS, one_hot
from apollo_tvm.frontend.torch.contractions import CONTRACTIONS
from apollo_tvm.frontend.torch.convolution import CONVOLUTIONS
from apollo_tvm.frontend.torch.pointwise import POINTWISE
from apollo_tvm.frontend.torch.random import RANDOM
from apollo_tvm.frontend.torch.reductions import REDUCTIONS
from apollo_tvm.frontend.torch.resizing import RESIZING
from apollo_tvm.frontend.torch.shaping import SHAPING
from apollo_tvm.frontend.torch.symbols import Symbols
from apollo_tvm.frontend.torch.traced import operator_name
from apollo_tvm.frontend.torch.windows import WINDOWS
from relay_passes.bindings import as_constant
from relay_passes.expr.index import ZERO, Index
from relay_passes.expr.parse import VALUE_TYPES
from relay_passes.limits import FOLDED_GROWTH

CONVERTERS = POINTWISE | SHAPING | REDUCTIONS | CONTRACTIONS | CONVOLUTIONS | WINDOWS | RESIZING | RANDOM
"""Those that also serve under `torch.compile`."""
ALL_CONVERTERS = CONVERTERS | BORROWED
_NO_EFFECT = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
_BROADCASTING = ("copy", "expand")
_NOT_RANDOM = "a model must not be random, so call .eval() on a module with dropout"
_OTHER_ROUTES = 'export it to ONNX, or use torch.compile(backend="apollo"), which leaves these to PyTorch'
_UNKNOWN = object()  # the value of what follows a refused operator, if not even its shape is known


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in VALUE_TYPES:
        raise NotImplementedError(f"{name} is not supported")
    return name


def decompositions() -> Any:
    """torch's table for its core operators, less what is converted better whole."""
    table = torch.export.default_decompositions()
    for target in [target for target in table.keys() if operator_name(target) in ALL_CONVERTERS]:  # noqa: SIM118
        table.pop(target)
    table.update(CHECKS | BAGS | {torch.ops.aten.one_hot.default: one_hot})
    return table


def require_condition(builder: relax.BlockBuilder, symbols: Symbols, condition: Any) -> None:
    for low, high in symbols.bounds(condition):
        if (low - high - 1).never_negative:
            raise InputError(
                f"the shapes break the condition {condition}, which the program was exported with"
            )
        require(builder, low, high, "the exported program")


class GraphConverter:
    """A value is a Relax tensor, a constant torch tensor, a number, a symbolic length or a list of them."""

    def __init__(self, builder: relax.BlockBuilder, symbols: Symbols) -> None:
        self._builder = builder
        self._symbols = symbols

    def convert(self, graph: Any, placeholders: Mapping[str, Any]) -> list[relax.Expr | None]:
        values: dict[Any, Any] = {}
        unsupported: dict[str, Any] = {}
        refused: dict[str, Exception] = {}
        last_uses = {source: node for node in graph.nodes for source in node.all_input_nodes}
        for node in graph.nodes:
            if node.op != "call_function":
                values[node] = placeholders.get(node.name, _UNKNOWN)
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.get)
            try:
                values[node] = self._value(node, args, kwargs, unsupported)
            except (NotImplementedError, tvm.error.InternalError) as error:
                reason = str(error).strip().partition("\n")[0]
                refused[f"{node.target} {node.name!r}: {reason}"] = error
                values[node] = self._stand_in(node)
            for source in node.all_input_nodes:
                if last_uses[source] is node:
                    del values[source]
        problems, advice = [f"cannot import {each}" for each in refused], _OTHER_ROUTES
        if unsupported:
            random = any(map(_is_random, unsupported.values()))
            advice = _NOT_RANDOM if random else advice
            problems.insert(0, f"unsupported torch operators: {', '.join(unsupported)}")
        if problems:
            raise ModelError("; ".join([*problems, advice])) from next(iter(refused.values()), None)
        return [self._result(value) for value in map_arg(graph.output_node().args[0], values.get)]

    def _value(self, node: Any, args: Any, kwargs: Any, unsupported: dict[str, Any]) -> Any:
        name, example, leaves = operator_name(node.target), node.meta.get("val"), tree_leaves((args, kwargs))
        if node.target is operator.getitem:
            return _UNKNOWN if args[0] is _UNKNOWN else args[0][args[1]]
        if name == "_assert_scalar" and not isinstance(args[0], bool) and args[0] is not _UNKNOWN:
            require_condition(self._builder, self._symbols, args[0])
        if name in (*_NO_EFFECT, "_assert_scalar"):
            return None
        if self._folds(node, leaves):
            return node.target(*args, **kwargs)
        of_sizes = not isinstance(node.target, torch._ops.OperatorBase) or name.startswith("sym_size")
        if not of_sizes and name not in ALL_CONVERTERS:
            unsupported[str(node.target)] = node.target
            return self._stand_in(node)
        if any(leaf is _UNKNOWN for leaf in leaves):
            return self._stand_in(node)
        if not of_sizes and any(isinstance(leaf, torch.SymFloat) for leaf in leaves):
            raise NotImplementedError("one of its numbers is known only at run time")
        if not of_sizes:
            return self._call(node, args, kwargs)
        if isinstance(example, torch.SymBool | torch.SymFloat):
            return example
        length = self._symbols.index(example)
        return length if length.value is None else length.value

    def _stand_in(self, node: Any) -> Any:
        """For the results of a refused node, so that the nodes after it can still be judged."""

        def zeros(example: Any) -> Any:
            try:
                return self._builder.emit(
                    R.zeros(shape_expr(self._shape(example)), dtype_name(example.dtype))
                )
            except NotImplementedError:
                return _UNKNOWN

        example = node.meta.get("val")
        return tree_map(lambda x: zeros(x) if isinstance(x, torch.Tensor) else _UNKNOWN, example)

    def _folds(self, node: Any, leaves: list[Any]) -> bool:
        unknown = relax.Expr | Index | torch.SymBool | torch.SymFloat
        if any(isinstance(leaf, unknown) or leaf is _UNKNOWN for leaf in leaves) or _is_random(node.target):
            return False
        given = sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))
        results = (each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
        return operator_name(node.target) not in CONVERTERS or (
            sum(math.prod(n.hint for n in self._shape(each)) for each in results) <= given + FOLDED_GROWTH
        )

    def _converter(self, node: Any) -> Converter:
        return ALL_CONVERTERS[operator_name(node.target)]

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        schema, example = node.target._schema.arguments, node.meta["val"]
        arguments = [*args, *(kwargs.get(each.name, each.default_value) for each in schema[len(args) :])]
        examples = [each for each in tree_leaves(example) if each is not None]

        def common_dtype() -> str:
            operands = map_arg(node.args[:2], lambda source: source.meta["val"])
            return dtype_name(torch.result_type(*(1 if isinstance(x, torch.SymInt) else x for x in operands)))

        shapes = [self._shape(each) for each in examples]
        call = Call(self._builder, shapes, dtype_name(examples[0].dtype), common_dtype, examples[0].is_cpu)
        if all(ZERO in shape for shape in shapes):
            results = [None] * len(shapes)
        else:
            operands = list(map(_as_operand, arguments))
            if torch.Tag.pointwise in node.target.tags or operator_name(node.target) in _BROADCASTING:
                operands = [call.fitted(x) if isinstance(x, relax.Expr) else x for x in operands]
            made = self._converter(node)(call, *operands)
            results = made if isinstance(made, list) else [made]
        finished = [
            self._finish(call, result, shape, dtype_name(each.dtype), node.name)
            for result, shape, each in zip(results, shapes, examples, strict=True)
        ]
        if isinstance(example, torch.Tensor):
            return finished[0]
        return [None if each is None else finished.pop(0) for each in example]

    def _finish(self, call: Call, result: Any, shape: list[Index], dtype: str, name: str) -> relax.Expr:
        """Give a result the type and the very shape that torch does."""
        result = self._builder.normalize(R.zeros(shape_expr(shape), dtype) if ZERO in shape else result)
        if isinstance(result, relax.Call | relax.TupleGetItem):
            result = emit_named(self._builder, result, name)
        found = shape_of(result)
        if found != shape:
            if len(found) != len(shape) or any((a - b).value for a, b in zip(found, shape, strict=True)):
                ours, theirs = (" x ".join(map(str, each)) for each in (found, shape))
                raise NotImplementedError(f"TVM gives the shape {ours} where torch gives {theirs}")
            result = R.reshape(result, shape_expr(shape))
        return call.cast(result, dtype)

    def _shape(self, example: Any) -> list[Index]:
        return [self._symbols.index(size) for size in example.shape]

    def _result(self, value: Any) -> relax.Expr | None:
        if isinstance(value, bool | int | float):
            value = torch.tensor(value)
        if isinstance(value, torch.SymBool | torch.SymFloat):
            raise ModelError(f"the result {value} is neither a tensor nor a whole number")
        if isinstance(value, Index):
            return Call(self._builder, [], "int64", lambda: "int64").cast(value, "int64")
        return _as_operand(value)


def _is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def _as_operand(argument: Any) -> Any:
    return map_aggregate(argument, lambda x: _constant(x) if isinstance(x, torch.Tensor) else x)


def _constant(tensor: Any) -> relax.Expr:
    """A copy, so that training the module further leaves the model as it is."""
    dtype, dense = dtype_name(tensor.dtype), tensor.detach().cpu().resolve_neg().contiguous()
    array = dense.view(torch.int16).numpy().view(dtype) if dtype == "bfloat16" else dense.numpy()
    return as_constant(array)
