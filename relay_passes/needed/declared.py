"""`skip_padding`: the user says that nobody reads the padded rows of the results, so they become 0.

That is a mask like any other, from which the rules then prove that those rows need not be computed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import tvm
from tvm import relax, te

from relay_passes.bindings import known_shape, with_body
from relay_passes.effects import donations
from relay_passes.expr.index import ZERO
from relay_passes.expr.scalar import Buffer, Load, Lookup, Scalar, constant, select
from relay_passes.expr.term import substitute, walk
from relay_passes.needed.masks import Masks, gate_of
from relay_passes.needed.nests import nest_of, operation_of
from relay_passes.needed.tokens import Tokens
from relay_passes.operations import OPERATOR, Operation, Tensors
from relay_passes.scopes import one_at_a_time

SKIP_PADDING = "skip_padding"


class MasksNothing(ValueError):
    """The input that is said to mark the padding hides no token."""


@one_at_a_time()
def with_padding_declared(
    module: tvm.IRModule, name: str, mask: int, numbers: Collection[int] | None = None
) -> tvm.IRModule:
    """Pass some or all of a function's results through copies that `with_rows_zeroed` knows by their mask."""
    module = relax.transform.ToNonDataflow()(module)
    builder, function, copies = relax.BlockBuilder(module), module[name], list[relax.Binding]()
    result, values = function.body.body, relax.analysis.get_var2val(function)
    while isinstance(values.get(result), relax.Var | relax.Tuple):
        result = values[result]

    def marked(number: int, x: relax.Expr) -> relax.Expr:
        if (
            number in donations(function)
            or number not in (numbers or [number])
            or len(known_shape(x) or ()) < 2
        ):
            return x
        call = builder.call_te(
            _copy,
            x,
            function.params[mask],
            primfunc_name_hint=SKIP_PADDING,
            primfunc_attrs={OPERATOR: SKIP_PADDING},
        )
        copies.append(relax.VarBinding(relax.Var(f"{getattr(x, 'name', 'result')}/real", x.ty), call))
        return copies[-1].var

    is_tuple = isinstance(result, relax.Tuple)
    fields = [marked(*each) for each in enumerate(result.fields if is_tuple else [function.body.body])]
    blocks = [*function.body.blocks, relax.BindingBlock(copies)]
    body = relax.SeqExpr(blocks, relax.Tuple(fields) if is_tuple else fields[0])
    builder.update_func(module.get_global_var(name), with_body(builder, function, body))
    return builder.get()


def _copy(x: te.Tensor, _mask: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda *i: x(*i), SKIP_PADDING)


def with_rows_zeroed(operations: Sequence[Operation], tensors: Tensors) -> dict[Operation, list[Operation]]:
    """For each of those copies, the operations that take its place. Padding is what no query attends to."""
    if not (copies := [each for each in operations if each.operator == SKIP_PADDING]):
        return {}
    named = copies[0].inputs[-1]
    for is_batch_first in (True, False):
        tokens = Tokens(operations, tensors, is_batch_first)
        masks = Masks(tokens)
        if (visible := _visible(tokens, masks, _made_from(named, operations))) is not None:
            visible = masks.stored("real", [masks.sample, masks.key], visible)
            zeroed = {each: [_zeroed(each, visible, tokens, masks)] for each in copies}
            return zeroed | {copies[0]: [*masks.operations, *zeroed[copies[0]]]}
    raise MasksNothing(
        f"skip_padding names the input {str(tensors.tensor(named).name)!r}, which masks nothing: "
        "it hides no key from a softmax, and multiplies no row by 0"
    )


def _made_from(given: Buffer, operations: Sequence[Operation]) -> set[Buffer]:
    """The tensors that its values reach. Those that it only picks rows for are not among them."""
    found = {given}
    for operation in operations:
        terms = walk([operation.primitive.value], lambda term: not isinstance(term, Lookup))
        if any(isinstance(each, Load) and each.buffer in found for each in terms):
            found.add(operation.result)
    return found


def _visible(tokens: Tokens, masks: Masks, marked: set[Buffer]) -> Scalar | None:
    marked -= tokens.content
    for score in masks.scores.values():
        if not marked.isdisjoint(score.value.varies_with):
            return masks.visible(score)
    for rows in tokens.rows.values():
        for read in (each for each in rows.nest.loads if tokens.token_count(each.buffer) == 1):
            if not marked.isdisjoint((gate := gate_of(rows.nest.value, read, tokens)).varies_with):
                return masks.read_at(tokens.place_of(read, rows.nest.axes), gate)
    return None


def _zeroed(copy: Operation, visible: Scalar, tokens: Tokens, masks: Masks) -> Operation:
    """A result whose axes were lost on the way has rows only if its shape leaves no doubt."""
    rows, shape = tokens.rows.get(copy.result), tokens.tensors.shape_of(copy.result)
    nest = rows.nest if rows else nest_of(copy, tokens.tensors)
    point = [rows.sample, *rows.tokens] if rows and rows.is_aligned else []
    is_sure = tokens.length.value is None or copy.inputs[0] not in tokens.producers
    if len(point) < 2 and is_sure and shape[:2] == (tokens.samples, tokens.length):
        nest = nest_of(copy, tokens.tensors)
        point = [*nest.kept[:2]] if tokens.samples.value != 1 else [None, nest.kept[0]]
    if len(point) == 2:
        places = {
            own: axis.index if axis else ZERO
            for own, axis in zip((masks.sample, masks.key), point, strict=True)
        }
        is_real = substitute([visible], places)[0]
        nest = replace(nest, value=select(is_real, nest.value, constant(0, nest.value.dtype)))
    return operation_of(nest, copy.result, SKIP_PADDING, tokens.tensors)
