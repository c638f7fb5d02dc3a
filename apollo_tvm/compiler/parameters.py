"""Weights that are parameters: compile as if they were constants, and prepare them in `transform_params`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from apollo_tvm.build.symbols import with_prefix
from apollo_tvm.runtime.plan import PLAN, Plan
from relay_passes.bindings import (
    Editor,
    all_bindings,
    as_constant,
    entry_functions,
    is_constant,
    is_deferred,
)
from relay_passes.deferred import Deferred, can_defer, deferred_of
from relay_passes.effects import CALLED_BY_MODEL, exposed_variables
from relay_passes.prepare.tied_weights import LARGE
from relay_passes.scopes import one_at_a_time

TRANSFORM, _PREFIX = "transform_params", "prepare_"
_ADVICE = (
    "{} reads {:.3g} million weights from parameters as they lie: without panels, folded scales, Winograd or "
    "narrowing, its products can take twice as long. Apply relax.transform.LiftTransformParams() first and "
    "call the function that it adds once, or bind the weights as constants"
)


@dataclass(frozen=True)
class Lifted:
    """A function that transforms weights, and those that take its results after their inputs."""

    transform: str
    users: Sequence[str]


def lifted_in(module: tvm.IRModule) -> list[Lifted]:
    """By TVM's names: `NAME_transform_params`, or one `transform_params` for all.

    A signature may change only if nothing calls the function but the user.
    """
    functions = {str(name.name_hint): each for name, each in entry_functions(module)}
    if not any(name.endswith(TRANSFORM) for name in functions):
        return []
    called = {str(x.name_hint) for each in functions.values() for x in relax.analysis.all_global_vars(each)}
    users: dict[str, list[str]] = {}
    for name, function in functions.items():
        transform = f"{name}_{TRANSFORM}" if f"{name}_{TRANSFORM}" in functions else TRANSFORM
        if "num_input" in function.attrs and transform in functions and not name.endswith(TRANSFORM):
            users.setdefault(transform, []).append(name)

    def fits(name: str, results: Any) -> bool:
        taken = relax.TupleType(_weight_types(functions[name]))
        is_free = name not in called and CALLED_BY_MODEL not in functions[name].attrs
        return is_free and bool(taken.fields) and tvm_ffi.structural_equal(taken, results, map_free_vars=True)

    return [
        Lifted(transform, names)
        for transform, names in users.items()
        if transform not in called and all(fits(name, functions[transform].body.ty) for name in names)
    ]


def weights_of(function: relax.Function) -> list[relax.Var]:
    return list(function.params)[int(function.attrs.get("num_input", len(function.params))) :]


def is_bundled(function: relax.Function) -> bool:
    return [type(each.ty) for each in weights_of(function)] == [relax.TupleType]


def unprepared(module: tvm.IRModule, lifted: Sequence[Lifted]) -> Iterator[str]:
    """A sentence for each function that would gain from a `transform_params`."""
    for name, function in entry_functions(module):
        if "num_input" in function.attrs and not name.name_hint.endswith(TRANSFORM):
            shapes = [ty.shape.values for ty in _weight_types(function) if can_defer(ty)]
            counts = [math.prod(map(int, shape)) for shape in shapes if len(shape) > 1]
            if max(counts, default=0) >= LARGE and not any(name.name_hint in each.users for each in lifted):
                yield _ADVICE.format(name.name_hint, sum(counts) / 1e6)


def fuse_lifted(
    module: tvm.IRModule,
    lifted: Sequence[Lifted],
    fuse_users: Callable[[tvm.IRModule], tvm.IRModule],
    fuse_transforms: Callable[[tvm.IRModule], tvm.IRModule],
) -> tvm.IRModule:
    """The users go first, since their plans say how they want each weight."""
    transforms = {each.transform for each in lifted}
    with one_at_a_time():
        exposed = exposed_variables(module)
        users = _without(module, transforms)
        given = [_defer(users, each, _learned(module[each.transform]), exposed) for each in lifted]
    fused = fuse_users(users)
    with one_at_a_time():
        rest = _without(module, {name for each in lifted for name in each.users})
        for name, function in rest.functions_items():
            rest[name] = function if name.name_hint in transforms else function.without_attr("global_symbol")
        for each, weights in zip(lifted, given, strict=True):
            rest = _hand_over(fused, rest, each, weights)
        rest = relax.transform.DeadCodeElimination(list(transforms))(rest)
    rest, plan = fuse_transforms(rest), Plan.of(fused)
    fused.update(with_prefix(rest, _PREFIX, lambda each: each.attrs.get("global_symbol") not in transforms))
    kernels = (replace(each, name=_PREFIX + each.name) for each in Plan.of(rest).kernels)
    return fused.with_attr(PLAN, Plan((*plan.kernels, *kernels)).to_json())


def _weight_types(function: relax.Function) -> list[Any]:
    weights = weights_of(function)
    return list(weights[0].ty.fields) if is_bundled(function) else [each.ty for each in weights]


def _without(module: tvm.IRModule, names: set[str]) -> tvm.IRModule:
    kept = {name: each for name, each in module.functions_items() if name.name_hint not in names}
    return tvm.IRModule(kept, module.attrs, module.global_infos)


@dataclass(frozen=True)
class _Given:
    weights: Sequence[Deferred | None]
    """For each result of the transform. One that is None, such as one of open size, is passed on as it is."""
    bundles: dict[str, str]
    """The parameter's name, for each user that takes its weights as one tuple."""


def _learned(transform: relax.Function) -> list[bool]:
    """For each result, whether it depends on the user's weights."""
    values = {each.var: each.value for each in all_bindings(transform.body)}
    learned = set(transform.params)
    for variable, value in values.items():
        learned.update([variable] * (not learned.isdisjoint(relax.analysis.free_vars(value))))
    result = transform.body.body
    while result in values:
        result = values[result]
    if not isinstance(result, relax.Tuple):
        return [True] * len(transform.body.ty.fields)
    return [not learned.isdisjoint(relax.analysis.free_vars(each)) for each in result.fields]


def _defer(module: tvm.IRModule, lifted: Lifted, learned: Sequence[bool], exposed: set[relax.Var]) -> _Given:
    """Put constants in the place of the users' weights."""
    functions = {name: module[name] for name in lifted.users}
    is_free = all(exposed.isdisjoint(weights_of(each)) for each in functions.values())
    types = _weight_types(functions[lifted.users[0]])
    weights = [
        Deferred(ty, is_learned=own) if is_free and can_defer(ty) else None
        for ty, own in zip(types, learned, strict=True)
    ]
    constants = [None if each is None else each.constant() for each in weights]
    for name, function in functions.items():
        own = weights_of(function)
        if is_bundled(function):
            own = [relax.Var(f"{own[0].name}_{n}", ty) for n, ty in enumerate(_weight_types(function))]
            bundle = relax.VarBinding(function.params[-1], relax.Tuple(own))
            function = _with_weights(function, own, [bundle])
        bound = {x: constant for x, constant in zip(own, constants, strict=True) if constant is not None}
        module[name] = function.bind_params(bound) if bound else function
    return _Given(weights, {name: f.params[-1].name for name, f in functions.items() if is_bundled(f)})


def _hand_over(fused: tvm.IRModule, rest: tvm.IRModule, lifted: Lifted, given: _Given) -> tvm.IRModule:
    """Make the constants that the fused users still read their parameters, and results of the transform."""
    wanted: dict[Deferred, Any] = {}

    def note(constant: relax.Expr) -> relax.Expr:
        if is_deferred(constant):
            wanted[deferred_of(constant)] = constant.ty  # type: ignore[index]
        return constant

    for name in lifted.users:
        tvm_ffi.structural_map(fused[name], (tvm.ir.GenericConst, note))
    transform, editor = rest[lifted.transform], Editor(rest)
    old = [editor.emit(transform.body.body[n], "given") for n in range(len(given.weights))]
    known = {each: variable for each, variable in zip(given.weights, old, strict=True) if each is not None}

    def written(array: Any) -> relax.Expr:
        if not isinstance(array, Deferred):
            return as_constant(array)
        if array not in known:
            assert array.write
            known[array] = editor.emit(array.write(editor.builder, *map(written, array.operands)), "prepared")
        assert tuple(map(int, known[array].ty.shape.values)) == array.shape
        return known[array]

    results = [x for each, x in zip(given.weights, old, strict=True) if each is None] + [
        *map(written, wanted)
    ]
    types = [relax.TupleType([each.ty for each in side]) for side in (old, results)]
    # If only the values differed, weights that another build has prepared would be taken in silence.
    marker = [relax.const([0], "int8")] * (results != old and tvm_ffi.structural_equal(*types))
    result = editor.emit(relax.Tuple([*results, *marker]), "weights")
    body = relax.SeqExpr([*transform.body.blocks, relax.BindingBlock(editor.bindings)], result)
    changed = relax.Function(transform.params, body, result.ty, transform.is_pure, transform.attrs)
    editor.builder.update_func(rest.get_global_var(lifted.transform), editor.builder.normalize(changed))
    for name in lifted.users:
        fused[name] = _with_parameters(fused[name], wanted, marker, given.bundles.get(name))
    return editor.builder.get()


def _with_parameters(
    function: relax.Function, wanted: dict[Deferred, Any], marker: Sequence[relax.Expr], bundle: str | None
) -> relax.Function:
    new = {each: relax.Var(f"weight{n}", ty) for n, (each, ty) in enumerate(wanted.items())}

    def variable(constant: relax.Expr) -> relax.Expr:
        return new.get(deferred_of(constant), constant) if is_constant(constant) else constant  # type: ignore[arg-type]

    function = tvm_ffi.structural_map(function, (tvm.ir.GenericConst, variable))
    own = [*weights_of(function), *new.values(), *(relax.Var("prepared", each.ty) for each in marker)]
    if bundle is None:
        return _with_weights(function, own, [])
    whole = relax.Var(bundle, relax.TupleType([each.ty for each in own]))
    return _with_weights(function, [whole], [relax.VarBinding(each, whole[n]) for n, each in enumerate(own)])


def _with_weights(
    function: relax.Function, weights: Sequence[relax.Var], first: Sequence[relax.Binding]
) -> relax.Function:
    parameters = [*function.params[: int(function.attrs["num_input"])], *weights]
    body = relax.SeqExpr([relax.BindingBlock(first), *function.body.blocks], function.body.body)
    changed = relax.Function(parameters, body, function.ret_ty, function.is_pure, function.attrs)
    return relax.BlockBuilder().normalize(changed)
