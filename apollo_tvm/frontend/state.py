"""Tie outputs to inputs. What grows by concatenation is then kept in a buffer, and only added to."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import equalized
from apollo_tvm.frontend.ops.checks import checked
from apollo_tvm.frontend.ops.updates import WRITES_ALONG, position, written_at
from apollo_tvm.frontend.sizes.lengths import require, require_equal, shape_expr, shape_of
from apollo_tvm.runtime.signature import Kept, Signature
from relay_passes.bindings import called_function, known_shape, op_name
from relay_passes.effects import DONATED
from relay_passes.expr.index import ZERO, Index, Size
from relay_passes.expr.parse import dtype_of
from relay_passes.scopes import function_scope

Ties = Mapping[int, int]
"""For an input's number, that of the output which replaces it."""
Axes = Mapping[int, int]
"""For the number of an input that grows in place, along which axis."""


def read_ties(state: Mapping[str, str], signature: Signature) -> dict[int, int]:
    """A `*` in an input's name stands for any text, and in its output's name for the same."""
    if not isinstance(state, Mapping) or not all(isinstance(n, str) for pair in state.items() for n in pair):
        raise ValueError(
            "state must map names of inputs to names of outputs, as {'past.*': 'present.*'} does"
        )
    ties: dict[int, int] = {}
    names = [each.name for each in signature.inputs]
    for source, target in state.items():
        pattern = re.compile("(.*)".join(map(re.escape, source.split("*", 1))), re.DOTALL)
        matches = {n: found for n, name in enumerate(names) if (found := pattern.fullmatch(name))}
        if not matches:
            raise ModelError(f"the state's {source!r} names no input; they are {_listed(names)}")
        for number, found in matches.items():
            output = target.replace("*", found[1], 1) if found.groups() else target
            if output not in signature.outputs:
                raise ModelError(f"there is no output {output!r}; they are {_listed(signature.outputs)}")
            if ties.setdefault(number, signature.outputs.index(output)) != signature.outputs.index(output):
                raise ModelError(f"input {names[number]!r} is tied to two outputs")
    return dict(sorted(ties.items()))


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*map(repr, names[:8]), *["…"] * (len(names) > 8)])


class Tied:
    """A module whose inputs and outputs are tied."""

    def __init__(self, module: tvm.IRModule, signature: Signature, ties: Ties) -> None:
        self._module = relax.transform.ToNonDataflow()(module)
        self._main, self._signature, self._ties = self._module["main"], signature, ties
        self._values = relax.analysis.get_var2val(self._main)
        whole = self._source(self._main.body.body)
        if isinstance(whole.ty, relax.TupleType) and not isinstance(whole, relax.Tuple):
            raise ModelError("a model with state must return its tensors, and not the tuple that a call gave")
        self._results = list(map(self._source, whole.fields if isinstance(whole, relax.Tuple) else [whole]))
        self._pairs = {n: (self._main.params[n], self._results[output]) for n, output in ties.items()}
        for number, (old, new) in self._pairs.items():
            if known_shape(new) is None or (dtype_of(new), new.ty.ndim) != (dtype_of(old), old.ty.ndim):
                raise ModelError(
                    f"output {signature.outputs[ties[number]]!r} cannot replace input "
                    f"{signature.inputs[number].name!r}: their types or ranks differ"
                )

    def lengths_that_part(self) -> dict[tuple[int, int], str]:
        """New names for the axes that start with another's open length, but end with one of their own."""
        ends: dict[Index, list[Index]] = {}
        names = {}
        for number, (old, new) in self._pairs.items():
            for axis, (start, end) in enumerate(zip(shape_of(old), shape_of(new), strict=True)):
                if start.value is None and ZERO not in shape_of(new):
                    ends.setdefault(start, []).append(end)
                    names[number, axis] = str(start) + "'" * list(dict.fromkeys(ends[start])).index(end)
        return {place: name for place, name in names.items() if name.endswith("'")}

    def growing_axes(self) -> dict[int, int]:
        """Tensors that start with one length grow in place only if they all can, to one new length."""
        found = {n: growth[0] for n, pair in self._pairs.items() if (growth := self._growth(*pair))}
        ends: dict[Index, set[Index]] = {}
        for number, (old, new) in self._pairs.items():
            for axis, length in enumerate(shape_of(old)):
                ends.setdefault(length, set()).add(shape_of(new)[axis] if found.get(number) == axis else ZERO)
        return {n: axis for n, axis in found.items() if len(ends[shape_of(self._pairs[n][0])[axis]]) == 1}

    def lengths_of_a_step(self, axes: Axes) -> dict[Any, int]:
        """The open dimensions that are 1 when one sample grows by one position."""
        rows = (growth[1] for n in axes if (growth := self._growth(*self._pairs[n])))
        open_ones = {n for new in rows for n in known_shape(new) or () if isinstance(n, tirx.Var)}
        return {
            name: 1
            for number, (each, parameter) in enumerate(
                zip(self._signature.inputs, self._main.params, strict=True)
            )
            for name, length in zip(each.shape or (), known_shape(parameter) or (), strict=True)
            if number not in self._ties and length in open_ones
        }

    def with_state(self, axes: Axes, narrow: str | None = None) -> tuple[tvm.IRModule, Signature]:
        """Before: `main(past, x): present = concat(past, x); return f(present), present`
        After:  `main(x, buffer, counter): b = written_at(buffer, x); return f(b[:length]), b, new_counter`

        The buffers of float32 tensors are of the `narrow` type, if there is one.
        """
        others = self._module.clone()
        del others["main"]
        builder, capacity = relax.BlockBuilder(others), Size(tirx.Var("capacity", "int64")).index
        held, counters = {n: old for n, (old, _) in self._pairs.items()}, {}
        for number, axis in axes.items():
            shape = shape_of(held[number])
            counters[shape[axis]] = relax.Var(
                "counter", relax.TensorType(shape_expr([shape[axis], 0]), "uint8")
            )
            shape[axis] = capacity
            dtype = narrow if narrow and dtype_of(held[number]) == "float32" else dtype_of(held[number])
            held[number] = relax.Var(held[number].name, relax.TensorType(shape_expr(shape), dtype))
        given = [parameter for n, parameter in enumerate(self._main.params) if n not in self._ties]
        parameters = [*given, *held.values(), *counters.values()]
        shown = [n for n in range(len(self._results)) if n not in self._ties.values()]
        pairs = [[len(given) + n, len(shown) + n] for n in range(len(held))]
        attributes = {**self._main.attrs, "num_input": len(parameters), DONATED: json.dumps(pairs)}
        attributes.pop("global_symbol", None)
        with function_scope(builder, "main", parameters, attributes, self._main.is_pure):
            kept, lengths = self._emit_body(builder, held, axes)
            counted = (builder.emit(R.zeros(shape_expr([lengths[n], 0]), "uint8")) for n in counters)
            builder.emit_func_output(relax.Tuple([*(self._results[n] for n in shown), *kept, *counted]))
        inputs = tuple(each for n, each in enumerate(self._signature.inputs) if n not in self._ties)
        state = [
            replace(self._described(n, given, axes.get(n), list(counters)), dtype=dtype_of(held[n]))
            for n in held
        ]
        state += [Kept("", "uint8", (None, 0))] * len(counters)
        return builder.get(), Signature(
            inputs, tuple(self._signature.outputs[n] for n in shown), tuple(state)
        )

    def _source(self, value: relax.Expr) -> relax.Expr:
        found = self._values.get(value)
        if isinstance(found, relax.TupleGetItem) and isinstance(
            whole := self._source(found.tuple_value), relax.Tuple
        ):
            found = whole.fields[found.index]
        return self._source(found) if isinstance(found, relax.Var | relax.Tuple) else value

    def _growth(self, old: relax.Var, new: relax.Expr) -> tuple[int, relax.Expr, relax.Expr | None] | None:
        """The axis, the new rows, and where they start unless that is at the end."""
        call, start = self._values.get(new), None
        if (
            op_name(call) == "concat"
            and len(parts := list(getattr(self._source(call.args[0]), "fields", []))) == 2
        ):
            (base, rows), axis = parts, int(call.attrs.axis or 0) % old.ty.ndim
        elif (callee := called_function(self._module, call)) is not None and WRITES_ALONG in callee.attrs:
            (base, rows, start), axis = call.args[1].fields[:3], int(callee.attrs[WRITES_ALONG][0])
        else:
            return None
        is_open = isinstance(old.ty.shape.values[axis], tirx.Var) and shape_of(old) != shape_of(new)
        return (axis, rows, start) if is_open and self._source(base).same_as(old) else None

    def _emit_body(
        self, builder: relax.BlockBuilder, held: Mapping[int, relax.Var], axes: Axes
    ) -> tuple[list[relax.Expr], dict[Index, Index]]:
        """The state's new tensors, and for each length that grows the new one."""
        kept: dict[int, relax.Expr] = {}
        lengths: dict[Index, Index] = {}
        buffers: dict[relax.Expr, relax.Expr] = {}

        def show(variable: relax.Var, buffer: relax.Expr) -> None:
            rank, buffers[variable] = variable.ty.ndim, buffer
            view = views.window(builder, buffer, [0] * rank, [1] * rank, shape_of(variable))
            if dtype_of(buffer) != dtype_of(variable):
                view = R.astype(builder.emit(view), dtype_of(variable))
            builder.emit_normalized(relax.VarBinding(variable, builder.normalize(view)))

        def write(number: int, rows: relax.Expr, start: relax.Expr | None) -> None:
            """Without a `start`, the rows follow those that are in use."""
            (old, new), axis = self._pairs[number], axes[number]
            end, shape = shape_of(new)[axis], shape_of(held[number])
            require(builder, end, shape[axis], "the state", "a larger capacity for this call")
            require_equal(builder, lengths.setdefault(shape_of(old)[axis], end), end, "the state")
            shape[axis] = shape_of(rows)[axis]
            rows = _stored_as(builder, equalized(builder, rows, shape, "the state"), dtype_of(held[number]))
            at = position(builder, shape_of(old)[axis]) if start is None else start
            kept[number] = written_at(builder, held[number], rows, axis, at, appends=start is None)

        growths = {self._pairs[n][1]: (n, g) for n in axes if (g := self._growth(*self._pairs[n]))}
        for number in axes:
            show(self._pairs[number][0], held[number])
        for binding in (each for block in self._main.body.blocks for each in block.bindings):
            callee = called_function(self._module, binding.value)
            source = (
                binding.value.args[1].fields[0]
                if callee is not None and views.CORNER in callee.attrs
                else None
            )
            if binding.var in growths:
                number, (_, rows, start) = growths[binding.var]
                write(number, rows, start)
                show(binding.var, kept[number])
            elif source in buffers:  # two windows of open lengths would leave a division in each address
                show(binding.var, buffers[source])
            else:
                builder.emit_normalized(binding)
        for number, (old, new) in ((n, pair) for n, pair in self._pairs.items() if n not in kept):
            if ZERO in shape_of(new) and ZERO not in shape_of(old):  # a branch with nothing to say of it
                kept[number] = held[number]
                lengths |= {n: lengths.get(n, n) for n in shape_of(old)}
            elif number in axes:
                words = "to be new, since this call starts from no past"
                require(builder, shape_of(old)[axes[number]], 0, "the state", words)
                write(number, new, None)
            else:
                for own, given in zip(shape_of(old), shape_of(new), strict=True):
                    wanted = own if own.value is not None else lengths.setdefault(own, given)
                    require_equal(builder, given, wanted, f"the state's {old.name!r}")
                kept[number] = new
        return [kept[number] for number in held], lengths

    def _described(
        self, number: int, given: Sequence[relax.Var], axis: int | None, counted: list[Index]
    ) -> Kept:
        old = self._pairs[number][0]
        shape = shape_of(old)
        places = {
            n: (i, a) for i, each in reversed(list(enumerate(given))) for a, n in enumerate(shape_of(each))
        }
        follows = [
            (a, *places[n]) for a, n in enumerate(shape) if n.value is None and n in places and a != axis
        ]
        kept = Kept(self._signature.inputs[number].name, dtype_of(old), [n.value for n in shape], follows)
        return (
            kept
            if axis is None
            else replace(kept, axis=axis, counter=len(self._ties) + counted.index(shape[axis]))
        )


def _stored_as(builder: relax.BlockBuilder, rows: relax.Expr, dtype: str) -> relax.Expr:
    if dtype_of(rows := builder.normalize(rows)) == dtype:
        return rows
    size = builder.emit(R.abs(rows))
    overflows = R.logical_and(
        R.greater(size, relax.const(float(np.finfo(dtype).max))), R.less(size, relax.const(np.inf))
    )
    complaint = f"state_dtype={dtype!r} cannot hold a value of this call's state"
    return builder.emit(R.astype(checked(builder, rows, R.logical_not(overflows), complaint), dtype))
