"""What the operands of Relax's operators must share. TVM compares only those lengths that are fixed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import relax
from tvm.relax import Expr

from apollo_tvm.frontend.ops.broadcasting import equalized, stretched
from apollo_tvm.frontend.sizes.lengths import require, shape_of
from relay_passes.bindings import op_name
from relay_passes.expr.index import Index

Shape = Sequence[Index]
_Rule = Callable[..., Sequence[Shape]]
"""From the call's attributes and its operands' shapes, the shapes of those after the first."""


def _along(axes: Callable[..., Sequence[int]]) -> _Rule:
    def rule(attrs: object, x: Shape, *others: Shape) -> list[Shape]:
        wanted = [x[int(axis)] for axis in axes(attrs)]
        return [wanted if len(own) == len(wanted) else own for own in others]

    return rule


def _same_start(first: Shape, second: Shape, count: int) -> Shape:
    return [*first[:count], *second[count:]]


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("nn.layer_norm", "nn.rms_norm"), _along(lambda attrs: attrs.axes)),
    **dict.fromkeys(("nn.group_norm", "nn.instance_norm"), _along(lambda attrs: [attrs.channel_axis])),
    **dict.fromkeys(("nn.batch_norm", "quantize", "dequantize"), _along(lambda a: [a.axis])),
    **dict.fromkeys(("ewise_fma", "nn.cross_entropy_with_logits"), lambda _, x, *others: [x] * len(others)),
    **dict.fromkeys(
        ("nn.attention", "nn.attention_bias"),
        lambda _, q, k, v, *bias: [[q[0], *k[1:3], q[3]], [q[0], *k[1:3], v[3]], *bias],
    ),
    "reverse_sequence": _along(lambda attrs: [attrs.batch_axis]),
    "nn.nll_loss": lambda _, x, __, *weights: [[*x[: len(x) > 1], *x[2:]], *([x[:2][-1]] for _ in weights)],
    "gather_nd": lambda attrs, x, indices: [_same_start(x, indices, int(attrs.batch_dims))],
    "image.grid_sample": lambda _, x, grid: [_same_start(x, grid, 1)],
    "scatter_nd": lambda _, x, indices, updates: [indices, [*indices[:-1], *x[indices[-1].hint :]]],
    "scatter_elements": lambda _, x, indices, updates: [indices, indices],
    "gather_elements": lambda _, x, indices: [indices],
}
TIED = frozenset(_RULES)


def tied_operands(builder: relax.BlockBuilder, call: relax.Call) -> list[Expr]:
    """With the very same lengths where they must be equal. Other sizes are refused at each call."""
    name, shapes = str(op_name(call)), list(map(shape_of, call.args))
    first, *others = call.args
    for number, wanted in enumerate(_RULES[name](call.attrs, *shapes)):
        # A fixed mismatch is one that TVM has accepted.
        pairs = zip(shapes[number + 1], wanted, strict=False)
        kept = [own if None not in (own.value, new.value) else new for own, new in pairs]
        others[number] = equalized(builder, others[number], kept, name)
    if name == "nn.attention_bias":
        (batch, queries, heads, _), keys = shapes[0], shapes[1][1]
        others[-1] = stretched(builder, others[-1], [batch, heads, queries, keys])
    if name.endswith("_elements"):
        for axis, (length, taken) in enumerate(zip(*shapes[:2], strict=True)):
            if axis != int(call.attrs.axis) % len(shapes[0]):
                require(builder, taken, length, f"{name}'s indices")
    return [first, *others]
