"""Give a shape to Relax's operators where it depends on the sizes which side is broadcast or clamped."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable

import numpy as np
import tvm
from tvm import relax, tirx

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import aligned, equalized, joinable, stretched
from apollo_tvm.frontend.ops.einsum import einsum
from apollo_tvm.frontend.ops.run_time_slice import slice_at_run_time
from apollo_tvm.frontend.relax.operands import TIED, tied_operands
from apollo_tvm.frontend.sizes.checks import sizes_bound_by
from apollo_tvm.frontend.sizes.derived import DerivedSizes
from apollo_tvm.frontend.sizes.lengths import require_equal, shape_expr, shape_of
from relay_passes.bindings import all_bindings, entry_functions, known_shape, op_name
from relay_passes.effects import IDENTITY, exposed_variables
from relay_passes.expr.index import ZERO, Index, Size, as_index
from relay_passes.expr.parse import Unreadable, parse_shape
from relay_passes.expr.term import find, substitute
from relay_passes.limits import MAX_ELEMENTS
from relay_passes.prepare.inline import inline_with_sizes
from relay_passes.scopes import one_at_a_time

_BROADCASTING = frozenset(
    "add atan2 bitwise_and bitwise_or bitwise_xor divide equal floor_divide floor_mod greater greater_equal "
    "left_shift less less_equal log_add_exp logical_and logical_or logical_xor matmul maximum minimum mod "
    "multiply not_equal power right_shift subtract where".split()
)
_WITH_BOUNDS = ("broadcast_to", "strided_slice", "split", "einsum", "stack", "nn.pad", *TIED)
_PADDINGS = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@one_at_a_time()
def resolve_open_sizes(module: tvm.IRModule) -> tvm.IRModule:
    """Before: `add(a[n], b[m])`, which has no shape. After: `add(stretch(a)[k], stretch(b)[k])`.

    Private functions are inlined first, so that each call of one has its caller's sizes.
    """
    module = inline_with_sizes(module)
    functions = [
        (name, function)
        for name, function in entry_functions(module)
        if any(_is_recast(each) or _is_open(each.value) for each in all_bindings(function.body))
    ]
    if not functions:
        return module
    resolver = _Resolver(module)
    for name, function in functions:
        resolver.known = {size for parameter in function.params for size in sizes_bound_by(parameter)}
        resolver.builder_.update_func(name, resolver.visit_expr(function))
    return resolver.sizes.defined_in(resolver.builder_.get())


def _is_open(call: relax.Expr) -> bool:
    if op_name(call) in (*_BROADCASTING, "concat"):
        return isinstance(call.ty, relax.TensorType) and known_shape(call) is None
    if op_name(call) not in _WITH_BOUNDS:
        return op_name(call) == "dynamic_strided_slice" and known_shape(call.args[0]) is not None
    types = [call.ty, *(ty for each in call.args for ty in getattr(each.ty, "fields", [each.ty]))]
    lengths = (length for ty in types for length in known_shape(relax.Var("", ty)) or ())
    return not all(isinstance(length, tirx.IntImm) for length in lengths)


def _is_recast(binding: relax.Binding) -> bool:
    """Whether it gives a shape to a tensor that has one."""
    shapes = map(known_shape, (binding.var, binding.value))
    return isinstance(binding, relax.MatchCast) and all(shape is not None for shape in shapes)


@relax.expr_functor.mutator
class _Resolver(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self.sizes, self._exposed = DerivedSizes(), exposed_variables(module)
        self.known: set[Size] = set()

    def visit_match_cast_(self, cast: relax.MatchCast) -> None:
        """TVM would drop a cast from `m` to `n`, and with it both the check and the new shape."""
        value, new = self.visit_expr(cast.value), sizes_bound_by(cast.var) - self.known
        self.known |= new
        if known_shape(cast.var) is not None and known_shape(value) is not None:
            with contextlib.suppress(Unreadable):  # TVM's own check then stands
                value = self._recast(value, cast, new)
        self.builder_.emit_normalized(relax.MatchCast(cast.var, value, cast.ty))

    def _recast(self, value: relax.Expr, cast: relax.MatchCast, new: set[Size]) -> relax.Expr:
        own, wanted = shape_of(value), shape_of(cast.var)
        wanted = substitute(wanted, {size: own[wanted.index(size.index)] for size in new})
        if own == wanted or cast.value not in self._exposed:
            return equalized(self.builder_, value, wanted, "match_cast")
        for have, want in zip(own, wanted, strict=True):
            require_equal(self.builder_, have, want, "match_cast")
        ty = relax.TensorType(shape_expr(wanted), value.ty.dtype)
        return self.builder_.emit(relax.call_pure_packed(IDENTITY, value, ty_args=ty))  # a view would copy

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
        if name == "split":
            return self._split(call)
        if name == "dynamic_strided_slice":
            starts, ends, steps = call.args[1:]
            axes = relax.const(np.arange(first.ty.ndim), "int64")
            return slice_at_run_time(builder, first, starts, ends, axes, steps, python=True)
        if name == "nn.pad":
            widths = list(map(int, call.attrs.pad_width))
            pairs, mode = (
                list(zip(widths[::2], widths[1::2], strict=True)),
                _PADDINGS.get(call.attrs.pad_mode),
            )
            return None if mode is None else views.pad(builder, first, pairs, mode, first)
        if name == "einsum":
            return einsum(builder, self.sizes, call.attrs.subscripts, self._fields(first), name)
        if name == "broadcast_to":
            operands = [stretched(builder, first, shape_of(call)), call.args[1]]
        elif name == "stack":
            parts = self._fields(first)
            operands = [relax.Tuple([equalized(builder, x, shape_of(parts[0]), name) for x in parts])]
        elif name == "concat":
            if call.attrs.axis is None:
                return None
            operands = [relax.Tuple(joinable(builder, self._fields(first), int(call.attrs.axis), name))]
        elif name in TIED:
            operands = tied_operands(builder, call)
        else:
            operands = aligned(builder, self.sizes, list(call.args), 2 * (name == "matmul"))
        return relax.Call(call.op, operands, call.attrs, call.ty_args)

    def _fields(self, parts: relax.Expr) -> list[relax.Expr]:
        if isinstance(parts, relax.Tuple):
            return list(parts.fields)
        return [self.builder_.emit(parts[n]) for n in range(len(parts.ty.fields))]

    def _split(self, call: relax.Call) -> relax.Expr | None:
        x, cuts = call.args[0], call.attrs.indices_or_sections
        axis = int(call.attrs.axis) % x.ty.ndim
        if (length := shape_of(x)[axis]).value is not None:
            return None
        if isinstance(cuts, tirx.IntImm):
            if length.exact_quotient(as_index(int(cuts))) is not None:
                return None
            bounds = [length.ceildiv(int(cuts)) * n for n in range(1, int(cuts))]
        else:
            bounds = list(parse_shape(cuts))
        ranges = itertools.pairwise([ZERO, *bounds, length])
        return relax.Tuple([self.builder_.emit(self._window(x, [(axis, *each, 1)])) for each in ranges])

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
        steps = [step.hint for step in given[0]] if given else [1] * len(axes)
        return self._window(x, zip((axis.hint for axis in axes), starts, ends, steps, strict=True))

    def _window(self, x: relax.Expr, ranges: Iterable[tuple[int, Index, Index, int]]) -> relax.Expr:
        shape, firsts, strides = shape_of(x), [ZERO] * x.ty.ndim, [1] * x.ty.ndim
        for axis, start, end, step in ranges:
            firsts[axis], strides[axis], taken = views.clamped_range(
                start, end, step, shape[axis], python=True
            )
            shape[axis] = self.sizes.named(taken)
        return views.window(self.builder_, x, firsts, strides, shape)
