"""ONNX to Relax: walk the graph, open its functions, and hand each node to our converter or to TVM's."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import onnx
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from apollo_tvm.errors import FIX_SHAPES, ModelError
from apollo_tvm.frontend.onnx import functions
from apollo_tvm.frontend.onnx.attributes import MICROSOFT_DOMAIN, attributes_of, check_attributes
from apollo_tvm.frontend.onnx.folding import BROADCASTING, SMALL, broadcast_shape, evaluate
from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.onnx.open_dimensions import meetings
from apollo_tvm.frontend.onnx.ops import CONVERTERS, MICROSOFT
from apollo_tvm.frontend.onnx.quantization import FOUR_BIT_TYPES, FourBits
from apollo_tvm.frontend.onnx.refusals import refusal_of
from apollo_tvm.frontend.onnx.sequences import with_stacked_sequences
from apollo_tvm.frontend.onnx.size_arithmetic import DIVISIONS, is_symbolic, plain_if_fixed
from apollo_tvm.frontend.onnx.size_facts import SizeFacts
from apollo_tvm.frontend.ops.broadcasting import aligned
from apollo_tvm.frontend.quiet import ignoring
from apollo_tvm.frontend.sizes.lengths import (
    emit_named,
    require,
    size_tensor,
    with_named_lengths,
)
from apollo_tvm.runtime.signature import Signature
from relay_passes.bindings import as_constant, is_constant, known_shape, op_name
from relay_passes.expr.parse import VALUE_TYPES, dtype_of
from relay_passes.limits import MAX_NODES
from relay_passes.scopes import function_scope

T = TypeVar("T")
Flag = tuple[str, bool] | None
"""An input that is taken to have this value."""
Constants = dict[Hashable, Any]
"""A model's weights, and what nodes have folded them into. All the imports of one model share them."""
DEEPEST_NESTING = 64
# ONNX's Attention and RotaryEmbedding are opened by their definitions. TVM's converters are Microsoft's.
_TVM_OPERATORS = frozenset(filter(onnx.defs.has, onnx_frontend._get_convert_map())) - {
    "Attention",
    "RotaryEmbedding",
}
_PRODUCTS = re.compile("MatMul|Conv|Gemm|Einsum|Attention|LSTM|GRU|RNN|Loop|Scan|If")
_TAKE_FOUR_BITS = ("DequantizeLinear", "GatherBlockQuantized")
_UNKNOWN = object()  # the value of whatever follows a refused node


class _AlreadyRefused(Exception):
    """A node further in was refused, and is listed."""


class _TooLarge(Exception):
    """It ends the import of the whole outermost node."""


def import_onnx(
    model: onnx.ModelProto, signature: Signature, constants: Constants, flag: Flag = None, variant: int = 0
) -> tvm.IRModule:
    """`ModelError` lists every node that cannot be imported. Each `variant` draws other random numbers."""
    # TVM's importer prints and warns about things that we report, or have already handled.
    with ignoring(Warning), mock.patch.object(onnx_frontend, "print", lambda *_: None, create=True):
        facts = SizeFacts(signature)
        while True:  # again, as long as later nodes tell something about the sizes of earlier ones
            try:
                module = _Importer(model, facts, variant, constants).module(flag)
            except ModelError:
                if not facts.take_news():
                    raise
            else:
                if not facts.take_news():
                    return facts.derived.defined_in(module)


def emit_operator(
    builder: relax.BlockBuilder, operator: str, *inputs: Any, outputs: int = 1, **attrs: Any
) -> list[relax.Expr]:
    """One of ONNX's operators, for another importer. An input may also be None, or an array of lengths."""
    model = onnx.helper.make_model(onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 26)])
    importer = _Importer(model, SizeFacts(Signature((), ())), 0, {})
    importer.bb = builder
    given = ["" if x is None else f"operand{n}" for n, x in enumerate(inputs)]
    made = [f"{operator}{n or ''}" for n in range(outputs)]
    for name, x in zip(given, inputs, strict=True):
        if isinstance(x, np.ndarray):
            importer._define(name, plain_if_fixed(x))
        elif name:
            importer._nodes[name] = builder.emit(x) if isinstance(x, relax.Call) else x
    node = onnx.helper.make_node(operator, given, made, **attrs)
    with importer._inside(node):
        importer._import(node)
    return [importer._nodes[name] for name in made]


class _Importer(onnx_frontend.ONNXGraphImporter):
    _nodes: dict[str, Any]
    """What each name in scope stands for. An initializer that we cannot hold stands for the reason."""

    def __init__(self, model: onnx.ModelProto, facts: SizeFacts, variant: int, constants: Constants) -> None:
        super().__init__({}, "float32", sanitize=False)
        self._model, self.facts, self.variant = model, facts, variant
        self._opsets = {"": 1} | functions.opsets_of(model)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._sizes: dict[Any, np.ndarray] = {}
        self._path: list[onnx.NodeProto] = []  # the node being imported, after those that it lies in
        self._opened_nodes = 0
        self._refusals: dict[str, None] = {}
        self._hint = ""
        self._made: dict[Hashable, Any] = {}
        self._constants = constants

    def module(self, flag: Flag) -> tvm.IRModule:
        graph, sizes = self._model.graph, self.facts.variables
        for each in self.facts.signature.inputs:
            shape = [
                d if isinstance(d, int) else sizes.setdefault(d, tirx.Var(d, "int64"))
                for d in each.shape or ()
            ]
            held = each.dtype in VALUE_TYPES
            self._nodes[each.name] = self._new_var(each.name, shape, each.dtype) if held else each.dtype
        parameters = [value for value in self._nodes.values() if isinstance(value, relax.Var)]
        if flag:
            self._nodes[flag[0]] = as_constant(np.full([1] * self._nodes[flag[0]].ty.ndim, flag[1]))
        owners = (graph, *self._model.functions)
        branches = any(node.op_type == "If" for owner in owners for node in functions.all_nodes(owner.node))
        with function_scope(self.bb, "main", parameters, {"num_input": len(parameters)}):
            with contextlib.nullcontext() if branches else self.bb.dataflow():
                self._nodes |= {name: self.facts.in_multiples(self.bb, x) for name, x in self._nodes.items()}
                self._walk(graph)
                outputs = [self._nodes.get(value.name) for value in graph.output]
                complete = all(isinstance(value, relax.Expr) for value in outputs)
                result = results(*outputs) if complete else relax.Tuple([])
                name = graph.output[0].name if len(outputs) == 1 else "outputs"
                result = (
                    result if branches else emit_named(self.bb, self.bb.normalize(result), name, output=True)
                )
            self.bb.emit_func_output(result)
        # Only now that its blocks are closed, or TVM logs a warning after our message.
        if self._refusals:
            raise ModelError(f"cannot import {'; '.join(self._refusals)}{self._hint * bool(sizes)}")
        for each in self.facts.signature.inputs:
            if each.dtype not in VALUE_TYPES:
                raise ModelError(f"input {each.name!r} is {each.dtype}, which is not supported")
        for value, output in zip(graph.output, outputs, strict=True):
            if output is None:
                raise ModelError(f"nothing computes the output {value.name!r}")
            if not isinstance(output, relax.Expr):
                raise ModelError(f"output {value.name!r} is not a tensor of a supported type")
        return self.bb.get()

    def run(self, graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
        return self._run(graph, inputs, self._nodes)

    def convert(
        self, operator: str, *inputs: Any, as_of: int | None = None, outputs: int = 1, **attrs: Any
    ) -> relax.Expr:
        attrs["tvm_custom"] = {"name": operator, "num_outputs": outputs}
        operands = [x if x is None else self.bb.normalize(x) for x in inputs]
        return self._converted(CONVERTERS, operator, operands, attrs, as_of or self.opset)

    @property
    def place(self) -> str:
        return "/".join(node.output[0] for node in self._path)

    def feeds_a_product(self) -> bool:
        return len(self._path) > 1 or self._path[0].output[0] in self._before_products

    @cached_property
    def _before_products(self) -> set[str]:
        names: set[str] = set()
        for node in reversed(self._model.graph.node):
            if (
                _PRODUCTS.search(node.op_type)
                or _key(node) in self._functions
                or not names.isdisjoint(node.output)
            ):
                names.update(name for inner in functions.all_nodes([node]) for name in inner.input)
        return names

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if not self.facts.always_runs:
            return make()
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    def first_that_works(self, first: Callable[[], T], second: Callable[[], T]) -> T:
        before = dict(self._refusals)
        try:
            return first()
        except (_AlreadyRefused, NotImplementedError) as error:
            reasons, self._refusals = self._refusals, before
            try:
                return second()
            except (_AlreadyRefused, NotImplementedError):
                self._refusals = reasons
                raise error from None

    def _count_opened(self, nodes: int) -> None:
        self._opened_nodes += nodes
        if self._opened_nodes > MAX_NODES or len(self._path) > DEEPEST_NESTING:
            raise _TooLarge(
                f"functions and loops open into more than {MAX_NODES:,} nodes, "
                f"or nest more than {DEEPEST_NESTING} deep"
            )

    def _run(self, graph: onnx.GraphProto, inputs: Sequence[Any], visible: dict[str, Any]) -> list[Any]:
        if len(inputs) != len(graph.input):
            raise ValueError(f"its body takes {len(graph.input)} inputs, not {len(inputs)}")
        self._count_opened(len(graph.node) + 1)
        outer, listed = self._nodes, len(self._refusals)
        self._nodes = visible | {value.name: given for value, given in zip(graph.input, inputs, strict=True)}
        try:
            self._walk(graph)
            outputs = [self._nodes.get(value.name) for value in graph.output]
        finally:
            self._nodes = outer
        if len(self._refusals) > listed or any(value is _UNKNOWN for value in outputs):
            raise _AlreadyRefused
        if not all(isinstance(value, relax.Expr) for value in outputs):
            raise ValueError("its body does not compute all of its outputs")
        return outputs

    def _walk(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            if self._path or tensor.name not in self._constants:
                self._nodes[tensor.name] = _initial_value(tensor)
            if not self._path:
                self._nodes[tensor.name] = self._constants.setdefault(
                    tensor.name, self._nodes.get(tensor.name)
                )
        for node in with_stacked_sequences(graph):
            with self._inside(node):
                if not self._import_or_refuse(node):
                    self._nodes.update((name, _UNKNOWN) for name in node.output if name)

    @contextlib.contextmanager
    def _inside(self, node: onnx.NodeProto) -> Iterator[None]:
        self._path.append(node)
        try:
            yield
        finally:
            self._path.pop()

    def _import_or_refuse(self, node: onnx.NodeProto) -> bool:
        if self._refusal_of(node) or any(self._nodes.get(name) is _UNKNOWN for name in node.input):
            self._list_unknown_operators(node, set())
            return False
        try:
            self._import_or_recall(node)
        except _AlreadyRefused:
            return False
        except Exception as error:  # TVM's converters refuse with every type of exception
            if isinstance(error, _TooLarge) and len(self._path) > 1:
                raise
            self._refuse(node, _reason(error))
            if any(self._is_open(self._nodes.get(name)) for name in node.input):
                self._hint = f"; {FIX_SHAPES}"
            for graph in functions.subgraphs(node):
                self._list_unknown_in(graph.node, set())
            return False
        return True

    def _is_open(self, value: Any) -> bool:
        shape = known_shape(value) if isinstance(value, relax.Expr) else []
        return shape is None or value in self._sizes or not all(isinstance(n, tirx.IntImm) for n in shape)

    def _list_unknown_operators(self, node: onnx.NodeProto, seen: set[Any]) -> None:
        """All that can be told about a node whose inputs are not known."""
        if reason := self._refusal_of(node):
            self._refuse(node, reason)
        for graph in functions.subgraphs(node):
            self._list_unknown_in(graph.node, seen)
        if (key := _key(node)) in self._functions and key not in seen and len(self._path) < DEEPEST_NESTING:
            seen.add(key)
            self._list_unknown_in(self._functions[key].node, seen)

    def _list_unknown_in(self, nodes: Sequence[onnx.NodeProto], seen: set[Any]) -> None:
        for node in nodes:
            with self._inside(node):
                self._list_unknown_operators(node, seen)

    def _refuse(self, node: onnx.NodeProto, reason: str) -> None:
        place = " in ".join(map(_describe, reversed(self._path)))
        domain = functions.domain_of(node)
        opset = f"opset {self._opsets.get(domain, 1)}" + f" of {domain}" * bool(domain)
        self._refusals[f"{place} ({opset}): {reason}"] = None

    def _refusal_of(self, node: onnx.NodeProto) -> str | None:
        if _key(node) in self._functions:
            return None
        if functions.defining_schema(node, self._opsets) is None and not _has_converter(node):
            return "the operator is not supported"
        return refusal_of(node, self.opset)

    def _import_or_recall(self, node: onnx.NodeProto) -> None:
        """A weight is transposed once, however often the model is imported."""
        inputs = [self._nodes.get(name) for name in node.input]
        is_plain = len(self._path) == len(node.output) == 1 and not any(functions.subgraphs(node))
        if not (is_plain and inputs and all(map(is_constant, inputs))):
            self._import(node)
        elif (key := (node.output[0], *inputs)) in self._constants:
            self._nodes[node.output[0]] = self._constants[key]
        else:
            self._import(node)
            if is_constant(result := self._nodes.get(node.output[0])):
                self._constants[key] = result

    def _import(self, node: onnx.NodeProto) -> None:
        if missing := [name for name in node.input if name and name not in self._nodes]:
            raise ValueError(f"it reads {missing[0]!r}, which nothing before it defines")
        for name in filter(None, node.input):
            if not (isinstance(self._nodes[name], FourBits) and node.op_type in _TAKE_FOUR_BITS):
                _check_type(self._nodes[name])
        self.facts.meet(meetings(node, [self._nodes.get(name) for name in node.input], self.facts.signature))
        if _key(node) not in self._functions:
            first = getattr(self._nodes.get(node.input[0] if node.input else ""), "ty", None)
            check_attributes(node, self._opsets, first.ndim if isinstance(first, relax.TensorType) else -1)
        if _key(node) in self._functions:
            self._call(node, self._functions[_key(node)])
        elif not _has_converter(node):
            self._call_definition(node)
        elif node.op_type == "If":
            self._branch(node)
        elif not self._fold(node):
            self._convert_or_open(node)
        for name in filter(None, node.output):
            _check_type(self._nodes[name])
            _check_lengths(self._nodes[name])
            self._nodes[name] = self.facts.in_multiples(
                self.bb, with_named_lengths(self.bb, self._nodes[name], name)
            )

    def _convert_or_open(self, node: onnx.NodeProto) -> None:
        """Where a converter lacks an attribute or a type, the operator's definition may serve."""
        try:
            self._construct_nodes(onnx.GraphProto(node=[node]))
        except Exception as error:  # as above
            if functions.defining_schema(node, self._opsets) is None:
                raise
            listed = dict(self._refusals)
            try:
                self._call_definition(node)
            except (_AlreadyRefused, NotImplementedError):
                self._refusals = listed
                raise error from None
        prefix = "".join(f"{outer.output[0]}/" for outer in self._path[:-1])
        for name in node.output:
            value: Any = self._nodes.get(name)
            if op_name(value) and isinstance(value.ty, relax.TensorType):
                self._nodes[name] = emit_named(self.bb, value, prefix + name)

    def _call_definition(self, node: onnx.NodeProto) -> None:
        schema, opset = functions.defining_schema(node, self._opsets), self._opsets[functions.domain_of(node)]
        inputs = [self._nodes[name] if name else None for name in node.input]
        self._call(node, functions.operator_function(schema, node, inputs, opset))

    def _call(self, node: onnx.NodeProto, function: onnx.FunctionProto) -> None:
        inputs, outer = [self._nodes[name] for name in node.input if name], self._opsets
        self._opsets = outer | functions.opsets_of(function)
        try:
            outputs = self._run(functions.body_for(function, node), inputs, {})
        finally:
            self._opsets = outer
        self._nodes.update(zip(filter(None, node.output), outputs, strict=True))

    def _branch(self, node: onnx.NodeProto) -> None:
        """Exporters test shapes with `If`, and the branch not taken may not even be valid."""
        condition, graphs = self._nodes[node.input[0]], {each.name: each.g for each in node.attribute}
        branches = graphs["then_branch"], graphs["else_branch"]
        if is_constant(condition):
            outputs = self.run(branches[not condition.value.numpy().item()], [])
        elif self.bb.current_block_is_dataflow():
            raise NotImplementedError("its condition is known only at run time")
        else:
            if condition.ty.ndim:
                condition = self.bb.emit(relax.op.reshape(condition, []))
            scopes = [scope for scope in map(self._scope, branches) if scope is not None]
            if len(scopes) < 2:
                raise _AlreadyRefused
            chosen, count = self.bb.emit(relax.If(condition, *scopes)), len(node.output)
            outputs = [chosen] if count == 1 else [self.bb.emit(chosen[n]) for n in range(count)]
            types = zip(*([s.body.ty] if count == 1 else s.body.ty.fields for s in scopes), strict=True)
            made = zip(outputs, node.output, types, strict=True)
            outputs = [with_named_lengths(self.bb, *each) for each in made]
        self._nodes.update(zip(node.output, outputs, strict=True))

    def _scope(self, branch: onnx.GraphProto) -> relax.SeqExpr | None:
        self.bb._begin_binding_block()
        try:
            with self.facts.may_not_run():
                result = self.bb.emit(results(*self.run(branch, [])))
        except _AlreadyRefused:
            return None
        finally:
            block = self.bb._end_block()
        return relax.SeqExpr([block], result)

    def _fold(self, node: onnx.NodeProto) -> bool:
        """Shapes must be known by the time that a Reshape or a Slice is converted."""
        not_negative = partial(self.facts.not_negative, self.bb, who=_describe(node))
        arrays = (
            None
            if node.domain == MICROSOFT_DOMAIN
            else evaluate(node, self._nodes, self._sizes, self.opset, not_negative)
        )
        if arrays is None:
            return False
        for divisor in (
            self._sizes.get(self._nodes[node.input[1]], np.empty(0)).flat if node.op_type in DIVISIONS else ()
        ):
            require(self.bb, 1, divisor, _describe(node), "a divisor other than 0")
        for name, array in zip(node.output, arrays, strict=True):
            if node.op_type == "Constant":  # whose objects are strings
                self._nodes[name] = _constant(array)
            else:
                self._define(name, array)
        return True

    def _define(self, name: str, array: np.ndarray) -> None:
        self._nodes[name] = self.tensor_of(array) if is_symbolic(array) else _constant(array)

    def tensor_of(self, lengths: np.ndarray) -> relax.Expr:
        if not is_symbolic(plain := plain_if_fixed(lengths)):
            return as_constant(plain)
        # It is dead code, unless the graph computes with it.
        tensor = self.once((size_tensor, lengths.shape, *lengths.flat), lambda: size_tensor(self.bb, lengths))
        self._sizes[tensor] = lengths
        return tensor

    # What follows overrides TVM's importer.

    @property
    def opset(self) -> int:
        return self._opsets[""]

    @opset.setter
    def opset(self, _: int | None) -> None:
        """It follows the function that is being imported."""

    def _parse_attr(self, _: Sequence[onnx.AttributeProto]) -> dict[str, Any]:
        return attributes_of(self._path[-1])

    def _convert_operator(self, op_name: str, inputs: Any, attrs: dict[str, Any], opset: int) -> relax.Expr:
        return self._converted(_converters_for(self._path[-1]), op_name, inputs, attrs, opset)

    def _converted(
        self,
        converters: Mapping[str, Converter],
        op_name: str,
        inputs: Any,
        attrs: dict[str, Any],
        opset: int,
    ) -> relax.Expr:
        inputs = onnx_frontend.onnx_input(map(_constant_if_empty, inputs))
        if _grows(op_name, inputs):  # TVM's converters would fold it, whatever its size
            inputs = onnx_frontend.onnx_input(map(self.bb.emit, inputs))
        if op_name in (*BROADCASTING, "Sum", "Mean", "PRelu"):
            inputs = aligned(self.bb, self.facts.derived, inputs)
        node = Node(self.bb, list(inputs), attrs, opset, self._sizes, self, _describe(self._path[-1]))
        if op_name in converters and (result := converters[op_name](node)) is not None:
            return self.bb.normalize(result)
        return super()._convert_operator(op_name, onnx_frontend.onnx_input(node.inputs), attrs, opset)


def _key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or (node.output[0] if node.output else '')!r}"


def _converters_for(node: onnx.NodeProto) -> Mapping[str, Converter]:
    """Operators of two domains may have only their names in common."""
    return {"": CONVERTERS, MICROSOFT_DOMAIN: MICROSOFT}.get(functions.domain_of(node), {})


def _has_converter(node: onnx.NodeProto) -> bool:
    by_tvm = not functions.domain_of(node) and node.op_type in (*_TVM_OPERATORS, "If")
    return by_tvm or node.op_type in _converters_for(node)


def _initial_value(tensor: onnx.TensorProto) -> Any:
    try:
        return _constant(onnx.numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError) as error:
        return f"the damaged weight {tensor.name!r} ({_reason(error)})"


def _constant(array: np.ndarray) -> Any:
    if array.dtype.name in FOUR_BIT_TYPES:
        return FourBits.of(array)
    if array.dtype.name not in VALUE_TYPES:
        return "text" if array.dtype.kind in "OSU" else array.dtype.name
    return as_constant(array)


def _constant_if_empty(value: Any) -> Any:
    """An empty list of axes or sizes is known, even if it is an input."""
    shape = None if not isinstance(value, relax.Var) else known_shape(value)
    empty = shape is not None and len(shape) == 1 and isinstance(shape[0], tirx.IntImm) and not shape[0].value
    return _constant(np.zeros(0, np.int64)) if empty and dtype_of(value) == "int64" else value


def _grows(operator: str, inputs: Sequence[Any]) -> bool:
    if (operator != "Concat" and operator not in BROADCASTING) or not all(map(is_constant, inputs)):
        return False
    shapes = [tuple(value.value.shape) for value in inputs]
    return operator == "Concat" or math.prod(broadcast_shape(*shapes)) > max(SMALL, *map(math.prod, shapes))


def _check_type(value: Any) -> None:
    """TVM's 8-bit floats and sub-byte types neither round nor saturate as ONNX's do."""
    typed = isinstance(getattr(value, "ty", None), relax.TensorType) and value.ty.dtype is not None
    if isinstance(value, str) or (typed and dtype_of(value) not in VALUE_TYPES):
        raise NotImplementedError(f"{dtype_of(value) if typed else value} is not supported")


def _check_lengths(value: Any) -> None:
    """TVM infers a negative length for a window that is larger than its image, and fails only later."""
    lengths = getattr(getattr(value.ty, "shape", None), "values", None) or ()
    if any(isinstance(length, tirx.IntImm) and length.value < 0 for length in lengths):
        raise ValueError(f"its result would have the shape {list(lengths)}")


def _reason(error: Exception) -> str:
    """The first line, without TVM's failed condition, and with its dump of an operator cut to the name."""
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    if isinstance(error, AttributeError | LookupError):
        return f"these inputs and attributes are not supported ({type(error).__name__}: {line})"
    line = re.sub(r"^Check failed: .*?(?: is false| vs\. .*?\)) ?: (?=.)", "", line)
    return re.sub(r'ir\.Op\(.*?name="([\w.]+)".*?\)(?=,? [a-z]+ )', r"\1", line).rstrip(".")
