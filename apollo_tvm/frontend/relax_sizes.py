"""Give a shape to Relax's operators where it depends on the sizes which side is broadcast or clamped."""

from __future__ import annotations

import tvm
from tvm import relax

from apollo_tvm.frontend import views
from apollo_tvm.frontend.broadcasting import aligned, joinable, stretched
from apollo_tvm.frontend.derived_sizes import DerivedSizes
from apollo_tvm.frontend.sizes import shape_of
from relay_passes.bindings import all_bindings, entry_functions, known_shape, op_name
from relay_passes.expr.index import ZERO, Size
from relay_passes.expr.parse import Unreadable, parse_shape
from relay_passes.expr.term import find
from relay_passes.limits import MAX_ELEMENTS

_BROADCASTING = frozenset(
    "add atan2 bitwise_and bitwise_or bitwise_xor divide equal floor_divide floor_mod greater greater_equal "
    "left_shift less less_equal log_add_exp logical_and logical_or logical_xor matmul maximum minimum mod "
    "multiply not_equal power right_shift subtract where".split()
)


def resolve_open_sizes(module: tvm.IRModule) -> tvm.IRModule:
    """Before: `add(a[n], b[m])`, which has no shape. After: `add(stretch(a)[k], stretch(b)[k])`."""
    functions = [
        (name, function)
        for name, function in entry_functions(module)
        if any(_is_open(each.value) for each in all_bindings(function.body))
    ]
    if not functions:
        return module
    resolver = _Resolver(module)
    for name, function in functions:
        resolver.builder_.update_func(name, resolver.visit_expr(function))
    return resolver.sizes.defined_in(resolver.builder_.get())


def _is_open(call: relax.Expr) -> bool:
    if op_name(call) in (*_BROADCASTING, "concat"):
        return isinstance(call.ty, relax.TensorType) and known_shape(call) is None
    shape = known_shape(call) if op_name(call) in ("broadcast_to", "strided_slice") else None
    return shape is not None and not all(
        isinstance(n, tvm.tirx.IntImm) for n in (*shape, *(known_shape(call.args[0]) or ()))
    )


@relax.expr_functor.mutator
class _Resolver(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self.sizes = DerivedSizes()

    def visit_call_(self, old: relax.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(old))
        try:
            resolved = self._resolved(call) if _is_open(call) else None
        except (Unreadable, NotImplementedError):  # an operand's own shape is unknown, so TVM must find it
            return call
        return call if resolved is None else resolved

    def _resolved(self, call: relax.Call) -> relax.Expr | None:
        name, builder, first = op_name(call), self.builder_, call.args[0]
        if name == "strided_slice":
            return self._slice(call)
        if name == "broadcast_to":
            operands = [stretched(builder, first, shape_of(call)), call.args[1]]
        elif name == "concat":
            operands = [
                self._parts(first if isinstance(first, relax.Tuple) else self.lookup_binding(first), call)
            ]
        else:
            operands = aligned(builder, self.sizes, list(call.args), 2 * (name == "matmul"))
        return relax.Call(call.op, operands, call.attrs, call.ty_args)

    def _parts(self, parts: relax.Expr | None, call: relax.Call) -> relax.Expr:
        if not isinstance(parts, relax.Tuple) or call.attrs.axis is None:
            return call.args[0]
        return relax.Tuple(joinable(self.builder_, list(parts.fields), int(call.attrs.axis), "concat"))

    def _slice(self, call: relax.Call) -> relax.Expr | None:
        x, lists = call.args[0], call.args[1:]
        if not all(isinstance(each, relax.Tuple) for each in lists):
            return None
        axes, starts, ends, *given = (parse_shape(each.fields) for each in lists)
        if find([*axes, *(step for steps in given for step in steps)], Size):
            return None
        # On an open axis TVM takes a fixed bound as it stands, even a negative one, and reads out of bounds.
        plain = all(0 <= (bound.value or 0) < MAX_ELEMENTS for bound in (*starts, *ends))
        if call.attrs.assume_inbound and (plain or any(step.hint < 0 for steps in given for step in steps)):
            return None
        shape, firsts, strides = shape_of(x), [ZERO] * x.ty.ndim, [1] * x.ty.ndim
        for n, axis in enumerate(each.hint for each in axes):
            step = given[0][n].hint if given else 1
            firsts[axis], strides[axis], taken = views.clamped_range(
                starts[n], ends[n], step, shape[axis], python=True
            )
            shape[axis] = self.sizes.named(taken)
        return views.window(self.builder_, x, firsts, strides, shape)
