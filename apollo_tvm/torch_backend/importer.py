"""Segments as Relax functions, whose parameters and results are tensors as they lie in memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import tvm
from tvm import relax, topi
from tvm.relax import op as R

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.sizes.lengths import emit_named, shape_expr
from apollo_tvm.frontend.torch.call import Converter
from apollo_tvm.frontend.torch.graph import CONVERTERS, GraphConverter, dtype_name
from apollo_tvm.frontend.torch.shaping import IN_PLACE
from apollo_tvm.frontend.torch.traced import example, operator_name
from apollo_tvm.plan.sizes import TYPICAL_SIZES
from apollo_tvm.torch_backend.roles import picks
from apollo_tvm.torch_backend.segments import Segment
from apollo_tvm.torch_backend.sizes import GraphSizes
from apollo_tvm.torch_backend.strides import Order, channels_last, inverse
from relay_passes.effects import DONATED
from relay_passes.expr.parse import Unreadable
from relay_passes.prepare.channels_last import CHANNEL_AXIS
from relay_passes.refusal import Refusal
from relay_passes.scopes import function_scope

_REFUSED = (ModelError, NotImplementedError, Unreadable)


def import_segments(
    segments: Mapping[str, Segment],
    sizes: GraphSizes,
    layout: Callable[[Any], Order],
    donated: Mapping[Any, Any],
) -> tvm.IRModule:
    """`donated` has, for some results, the input that may be updated in their place."""
    builder = relax.BlockBuilder()
    for name, segment in segments.items():
        _add_function(builder, name, segment, sizes, layout, donated)
    typical = {variable.name: size for variable, size in zip(sizes.variables, sizes.typical, strict=True)}
    return builder.get().with_attr(TYPICAL_SIZES, json.dumps(typical))


def import_alone(sizes: GraphSizes, node: Any) -> tvm.IRModule:
    tensors = [source for source in node.all_input_nodes if isinstance(example(source), torch.Tensor)]
    parts = [pick for pick in picks(node) if example(pick) is not None]
    alone = Segment(tensors, [node, *parts], [node] if isinstance(example(node), torch.Tensor) else parts)
    return import_segments({"main": alone}, sizes, lambda each: tuple(range(example(each).ndim)), {})


def try_import(sizes: GraphSizes, node: Any) -> Refusal | None:
    """Why a node cannot be part of a segment, if it cannot."""
    try:
        import_alone(sizes, node)
    except _REFUSED as error:
        return Refusal("opaque", str(error.__cause__ or error).strip().partition("\n")[0])
    return None


def _add_function(
    builder: relax.BlockBuilder,
    name: str,
    segment: Segment,
    sizes: GraphSizes,
    layout: Callable[[Any], Order],
    donated: Mapping[Any, Any],
) -> None:
    def parameter(node: Any) -> relax.Var:
        shape = [sizes.symbols.index(example(node).shape[axis]) for axis in layout(node)]
        return relax.Var(node.name, relax.TensorType(shape_expr(shape), dtype_name(example(node).dtype)))

    parameters = list(map(parameter, segment.inputs))
    places = {node: n for n, node in enumerate(segment.inputs, 1)}
    given_up = [[places[donated[node]], n] for n, node in enumerate(segment.outputs) if node in donated]
    updates = {
        each.name for node in segment.outputs if node in donated for each in _updates(node, donated[node])
    }
    converter = _Converter(builder, sizes, {node.name: layout(node) for node in segment.outputs}, updates)
    graph, numbers = _graph_of(segment, sizes)
    try:
        lengths = relax.Var("sizes", relax.ShapeType(sizes.variables))
        with function_scope(builder, name, [lengths, *parameters], {DONATED: json.dumps(given_up)}):
            with builder.dataflow():
                pairs = zip(segment.inputs, parameters, strict=True)
                values = {node.name: _logical(builder, stored, layout(node)) for node, stored in pairs}
                results = converter.convert(graph, values | numbers)
                pairs = zip(segment.outputs, results, strict=True)
                output = builder.emit_output(relax.Tuple([converter.stored.get(n.name, r) for n, r in pairs]))
            builder.emit_func_output(output)
    except BaseException:
        builder._end_block()  # or TVM logs a warning about it
        raise


def _updates(result: Any, given: Any) -> list[Any]:
    """The slices that are assigned on the way from an input to its new value."""
    chain = [result]
    while operator_name(chain[-1].target) in ("slice_scatter", "select_scatter", "index_put"):
        chain.append(chain[-1].args[0])
    return [node for node in chain if operator_name(node.target) in IN_PLACE] if chain[-1] is given else []


def _graph_of(segment: Segment, sizes: GraphSizes) -> tuple[Any, dict[str, Any]]:
    """The segment alone, and the values of the numbers among its placeholders."""
    graph, copies, numbers = torch.fx.Graph(), {}, {}
    members = {*segment.inputs, *segment.nodes}
    sources = dict.fromkeys(source for node in segment.nodes for source in node.all_input_nodes)
    for node in (*segment.inputs, *(source for source in sources if source not in members)):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = value = example(node)
        if node not in members:
            if not isinstance(value, int | torch.SymInt):
                raise NotImplementedError("one of its numbers is known only at run time")
            length = sizes.symbols.index(value)
            numbers[node.name] = length if length.value is None else length.value
    for node in segment.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in segment.outputs])
    return graph, numbers


def _logical(builder: relax.BlockBuilder, stored: relax.Expr, order: Order) -> relax.Expr:
    if order == tuple(sorted(order)):
        return stored
    if len(order) < 4 or order != channels_last(len(order)):
        return builder.emit(R.permute_dims(stored, inverse(order)))
    return builder.emit_te(topi.transpose, stored, inverse(order), primfunc_attrs={CHANNEL_AXIS: 1})


class _Converter(GraphConverter):
    """Later readers of a result read what is stored, so that it is not also kept in another layout."""

    def __init__(
        self,
        builder: relax.BlockBuilder,
        sizes: GraphSizes,
        orders: Mapping[str, Sequence[int]],
        updates: Collection[str],
    ) -> None:
        super().__init__(builder, sizes.symbols)
        self._orders, self._updates = orders, updates
        self.stored: dict[str, relax.Expr] = {}

    def _converter(self, node: Any) -> Converter:
        return (IN_PLACE if node.name in self._updates else CONVERTERS)[operator_name(node.target)]

    def _value(self, node: Any, *rest: Any) -> Any:
        value, order = super()._value(node, *rest), tuple(self._orders.get(node.name, ()))
        if order == tuple(sorted(order)):
            return value
        permuted = self._builder.normalize(R.permute_dims(self._result(value), order))
        self.stored[node.name] = emit_named(self._builder, permuted, f"{node.name}/stored")
        return _logical(self._builder, self.stored[node.name], order)
