"""Store a convolution's tensors with the channels contiguous, and carry that layout through the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx, topi

from relay_passes.bindings import (
    Editor,
    array_of,
    as_constant,
    called_function,
    entry_functions,
    is_constant,
    rewrite_bindings,
)
from relay_passes.decoding import Decodings
from relay_passes.effects import exposed_variables
from relay_passes.expr.parse import dtype_of
from relay_passes.operations import Operation, Tensors, read_operation
from relay_passes.primitive import innermost, loop_nests

CHANNEL_AXIS = "apollo.channel_axis"  # on a PrimFunc: this axis of its result is to be stored last
IMAGE_CHANNEL_AXIS = "apollo.image_channel_axis"  # likewise for its first argument
WIDE_GROUP = 16  # channels, which fill a vector
FEW_CHANNELS = 4  # up to here, an image is read as it lies

Indices = tuple[frozenset[Any], ...]
"""For each dimension of a load, the result's axes and the reduction variables that its index uses."""


def ChannelsLast() -> tvm.transform.Pass:
    """Before: `y[n, k, h, w] += x[n, c, h + r, w + s] * f[k, c, r, s];  z[n, k, h, w] = relu(y[n, k, h, w])`
    After:  `y[n, h, w, k] += x[n, h + r, w + s, c] * f[k, c, r, s];  z[n, h, w, k] = relu(y[n, h, w, k])`

    It reads and permutes index lists, so it serves every operator. A product with a constant filter
    starts the layout, and each reader keeps it if the channel is one axis of its own result.
    A tensor is transposed only where something else needs it.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if not _Layouts(module).started:
            return module
        module = relax.transform.CanonicalizeBindings()(module)  # so that no tensor has two names
        return relax.transform.DeadCodeElimination()(rewrite_bindings(module, _Layouts(module).rewrite))

    return tvm.transform.module_pass(run, 0, "ChannelsLast")


@dataclass(frozen=True)
class _Reads:
    """How a function of one loop nest indexes its tensor arguments."""

    loads: Mapping[int, Indices]
    factors: tuple[int, ...]
    """The two arguments whose product it sums, if it does."""


class _Layouts:
    def __init__(self, module: tvm.IRModule) -> None:
        self._moved: dict[relax.Expr, tuple[relax.Expr, int]] = {}
        """A tensor's twin, and the axis that is last in it."""
        self._exposed = exposed_variables(module)  # a twin would miss their updates
        self._wanted: dict[relax.Expr, int] = {}
        self.started: dict[relax.Var, int] = {}
        blocks = (block for _, function in entry_functions(module) for block in function.body.blocks)
        bindings = [binding for block in blocks for binding in block.bindings]
        self._outside_branches = {binding.var for binding in bindings}  # a twin must not leave its scope
        self._is_filter = Decodings(module).is_fixed
        self._transposed: set[relax.Var] = set()  # what a transpose has taken the contiguous axis from
        self._after_filters: set[relax.Var] = set()  # whatever follows a sum over an image's channels
        for binding in bindings:
            operands = (
                binding.value.args[1].fields if called_function(module, binding.value) is not None else ()
            )
            reads = _reads(called_function(module, binding.value)) if operands else None
            if not self._after_filters.isdisjoint(operands) or (reads and _mixes_channels(reads)):
                self._after_filters.add(binding.var)
            if reads and not reads.factors and binding.var.ty.ndim > 2:
                is_moved = len(reads.loads) == 1 and any(
                    _is_moved(indices[-1], binding.var) for indices in reads.loads.values() if indices
                )
                if is_moved or any(operands[n] in self._transposed for n in reads.loads):
                    self._transposed.add(binding.var)
        self._convolved: set[relax.Expr] = set()  # what some convolution will read, however changed
        for binding in reversed(bindings):
            function = called_function(module, binding.value)
            if function is not None and (reads := _reads(function)):
                self._look_ahead(binding.var, function, reads, list(binding.value.args[1].fields))
            if binding.var in self.started or binding.var in self._convolved:
                self._convolved.update(relax.analysis.free_vars(binding.value))

    def _look_ahead(self, result: relax.Var, function: Any, reads: _Reads, arguments: Sequence[Any]) -> None:
        """Find the convolutions, and ask for their images with channels last.

        The request goes back through padding, and up to a transpose that it will cancel.
        """
        filters = [n for n in reads.factors if self._is_filter(arguments[n])]
        if CHANNEL_AXIS in function.attrs:
            self.started[result] = int(function.attrs[CHANNEL_AXIS])
        elif IMAGE_CHANNEL_AXIS in function.attrs:
            self._wanted[arguments[0]] = int(function.attrs[IMAGE_CHANNEL_AXIS])
        elif len(filters) == 1 and result.ty.ndim > 2:
            axes = {axis for used in reads.loads[filters[0]] for axis in used if isinstance(axis, int)}
            (image,) = set(reads.factors) - set(filters)
            if len(axes) != 1 or _is_last(result, channel := axes.pop()):
                return
            grouped = [dim for dim, used in enumerate(reads.loads[image]) if channel in used]
            summed = [dim for dim, used in enumerate(reads.loads[image]) if _is_summed(used)]
            # A convolution with narrow groups does well in either layout, so a first one keeps its image's.
            is_wide = (
                _fixed(arguments[filters[0]].ty.shape.values[1 % arguments[filters[0]].ty.ndim]) >= WIDE_GROUP
            )
            is_later = arguments[image] in self._transposed or arguments[image] in self._after_filters
            if not grouped or is_wide or is_later:
                self.started[result] = channel
                if dims := grouped or summed:
                    self._wanted[arguments[image]] = dims[0]
        elif result in self._wanted and not reads.factors:
            for n, indices in reads.loads.items():
                is_aligned = len(indices) == result.ty.ndim and indices[self._wanted[result]] <= {
                    self._wanted[result]
                }
                is_padding = sum(map(bool, reads.loads.values())) == 1 and all(
                    used <= {axis} for axis, used in enumerate(indices)
                )
                if is_aligned and (is_padding or arguments[n] in self._transposed):
                    self._wanted[arguments[n]] = self._wanted[result]

    def rewrite(self, editor: Editor, result: relax.Var, value: relax.Expr) -> relax.Expr | None:
        function = called_function(editor.module, value) if result in self._outside_branches else None
        reads = None if function is None else _reads(function)
        if reads is None:
            return None
        arguments = list(value.args[1].fields)
        for n in reads.loads:
            self._provide(editor, arguments[n], result)
        moved = {n: self._moved[arguments[n]] for n in reads.loads if arguments[n] in self._moved}
        if not moved and result not in self.started:
            return None
        if result not in self._convolved and not reads.factors and _spreads(reads, moved, arguments):
            return None
        if not isinstance(
            read_operation(editor.module, relax.VarBinding(result, value), Tensors()), Operation
        ):
            return None
        carried = [reads.loads[n][axis] for n, (_, axis) in moved.items()]
        is_grouped = any(map(self._is_filter, (arguments[n] for n in reads.factors)))
        own = (
            axis for used in carried if len(used) <= 1 + is_grouped for axis in used if isinstance(axis, int)
        )
        channel = self.started.get(result, next(own, None))
        if any(used == {channel} for n, each in reads.loads.items() if n in moved for used in each):
            moved |= _constants_along(channel, reads, arguments)
        elif is_grouped and channel is not None and _is_one(result.ty.shape.values[channel]):
            for (summed,) in (used for used in carried if len(used) == 1):  # such a filter is never packed
                moved |= _constants_along(summed, reads, arguments)
        last = {n: axis for n, (_, axis) in moved.items()}
        ty = result.ty
        if channel is not None and not _is_last(result, channel):
            last[len(arguments)] = channel
            ty = relax.TensorType(_to_end(list(ty.shape.values), channel), ty.dtype)
        permuted = editor.builder.add_func(_permuted(function, tuple(last.items())), value.args[0].name_hint)
        call = relax.call_tir(
            permuted, [moved[n][0] if n in moved else a for n, a in enumerate(arguments)], ty
        )
        if len(arguments) not in last:
            return call
        twin = editor.emit(call, result.name)
        if result not in self._exposed:
            self._moved[result] = twin, last[len(arguments)]
        order = _to_end(list(range(ty.ndim)), last[len(arguments)])
        return editor.builder.call_te(topi.transpose, twin, np.argsort(order).tolist())

    def _provide(self, editor: Editor, tensor: relax.Expr, reader: relax.Var) -> None:
        """Transpose an image that arrives in another layout."""
        axis = None if tensor in self._exposed else self._wanted.get(tensor)
        if axis is None or tensor in self._moved or is_constant(tensor) or _is_last(tensor, axis):
            return
        channels = tensor.ty.shape.values[axis]
        if (
            tensor in self._transposed
            or not isinstance(channels, tirx.IntImm)
            or int(channels) > FEW_CHANNELS
        ):
            call = editor.builder.call_te(topi.transpose, tensor, _to_end(list(range(tensor.ty.ndim)), axis))
            self._moved[tensor] = editor.emit(call, f"{reader.name}/channels_last"), axis


def _constants_along(channel: Any, reads: _Reads, arguments: Sequence[Any]) -> dict[int, tuple[Any, int]]:
    """A depthwise filter, or any constant that is read beside an image, is laid out like it.

    `channel` is an axis of the result, or a variable of the sum.
    """
    found = {}
    for n, indices in reads.loads.items():
        axis = next((dim for dim, used in enumerate(indices) if used == {channel}), None)
        if is_constant(arguments[n]) and axis is not None and not _is_last(arguments[n], axis):
            others = [dim for dim in range(len(indices)) if dim != axis]
            found[n] = as_constant(array_of(arguments[n]).transpose(*others, axis)), axis
    return found


def _spreads(reads: _Reads, moved: Mapping[int, Any], arguments: Sequence[Any]) -> bool:
    """Whether it gathers from an image, as a network's last resize does. That is better transposed before."""
    positions = (each for n, each in enumerate(arguments) if n in reads.loads and n not in moved)
    return len(moved) == 1 and any(each.ty.ndim == 1 and dtype_of(each) == "int64" for each in positions)


def _mixes_channels(reads: _Reads) -> bool:
    return bool(reads.factors) and all(len(each) > 2 and _is_summed(each[1]) for each in reads.loads.values())


def _is_summed(used: frozenset[Any]) -> bool:
    return bool(used) and not any(isinstance(axis, int) for axis in used)


def _is_moved(used: frozenset[Any], result: relax.Var) -> bool:
    """Whether the contiguous index of a load is one axis of the result, and not the last."""
    return len(used) == 1 and not _is_summed(used) and not _is_last(result, *used)


def _is_last(tensor: relax.Expr, axis: int) -> bool:
    """Whether moving the axis to the end would move no element."""
    return all(map(_is_one, list(tensor.ty.shape.values)[axis + 1 :]))


def _is_one(extent: Any) -> bool:
    return _fixed(extent) == 1


def _fixed(extent: Any) -> int:
    """0 for an open length."""
    return int(extent) if isinstance(extent, tirx.IntImm) else 0


def _to_end(items: list[Any], axis: int) -> list[Any]:
    return [*items[:axis], *items[axis + 1 :], items[axis]]


@lru_cache(maxsize=1024)
def _reads(function: tirx.PrimFunc) -> _Reads | None:
    nests = loop_nests(function)
    realize = innermost(nests[0])[1] if nests and len(nests) == 1 else None
    store = realize.block.body if isinstance(realize, s_tir.SBlockRealize) else None
    if not isinstance(store, tirx.BufferStore) or not store.buffer.same_as(function.params[-1]):
        return None
    # A depthwise convolution sums over one channel, which must not hide that it carries the channels on.
    ranges = {each.var: each.dom.extent for each in realize.block.iter_vars}  # type: ignore[union-attr]
    names = {
        v: v for v, extent in ranges.items() if not (isinstance(extent, tirx.IntImm) and extent.value == 1)
    }
    names |= {index: axis for axis, index in enumerate(store.indices) if isinstance(index, tirx.Var)}
    numbers = {parameter: n for n, parameter in enumerate(list(function.params)[:-1])}
    loads: dict[int, Indices] = {}

    def note(load: tvm.ir.TensorLoad) -> None:
        if load.source in numbers:
            variables = map(tirx.analysis.undefined_vars, load.indices)
            loads[numbers[load.source]] = tuple(
                frozenset(names[v] for v in vs if v in names) for vs in variables
            )

    tvm_ffi.structural_walk(store.value, (tvm.ir.TensorLoad, note))
    product = store.value.b if isinstance(store.value, tirx.Add) and realize.block.init else None  # type: ignore[union-attr]
    return _Reads(loads, tuple(loads) if isinstance(product, tirx.Mul) and len(loads) == 2 else ())


@lru_cache(maxsize=1024)
def _permuted(function: tirx.PrimFunc, last: tuple[tuple[int, int], ...]) -> tirx.PrimFunc:
    """`last` gives, for some parameters, the axis that moves to the end."""
    new = {}
    for n, axis in last:
        old = function.params[n]
        new[old] = tirx.decl_buffer(_to_end(list(old.shape), axis), old.dtype, old.name), axis

    def load(node: tvm.ir.TensorLoad) -> Any:
        if node.source not in new:
            return node
        return tirx.BufferLoad(new[node.source][0], _to_end(list(node.indices), new[node.source][1]))

    def store(node: tirx.BufferStore) -> Any:
        if node.buffer not in new:
            return node
        return tirx.BufferStore(
            new[node.buffer][0], node.value, _to_end(list(node.indices), new[node.buffer][1])
        )

    def without_regions(block: s_tir.SBlock) -> Any:
        return s_tir.SBlock(block.iter_vars, [], [], block.name_hint, block.body, block.init)

    changes = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (s_tir.SBlock, without_regions)]
    parameters = [new[p][0] if p in new else p for p in function.params]
    body = tvm_ffi.structural_map(function.body, changes)
    return s_tir.renew_defs(tirx.PrimFunc(parameters, body, function.ret_type, function.attrs))
