"""Replace each loop of a fused module by what runs it, and say so in the plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import relax, tirx

from apollo_tvm.lower.loops.kernel import LoopKernel, as_one_kernel
from apollo_tvm.lower.loops.recursion import by_recursion
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.runtime.plan import Kernel, Launch
from apollo_tvm.targets.target import KERNEL
from relay_passes.bindings import rewrite_blocks
from relay_passes.effects import allow_impure_calls
from relay_passes.expr.index import Size
from relay_passes.expr.parse import dtype_of
from relay_passes.nodes import Loop, loops_of
from relay_passes.refusal import Refusal

_APART = Refusal("loop", "each of its kernels is launched on its own")


@dataclass(frozen=True)
class Entry:
    """Of the plan. One with a `loop` holds the place of that body."""

    kernel: Kernel
    computation: Computation | None = None
    sizes: Sequence[Size] = ()
    loop: str | None = None
    call: relax.Var | None = None
    """What the launch of a fused kernel is bound to."""


def close_loops(
    module: tvm.IRModule, entries: list[Entry], kernels: dict[str, tirx.PrimFunc], cores: int | None
) -> tuple[tvm.IRModule, list[Entry]]:
    """Adds to `kernels`. A loop may become one kernel only if the `cores` that share its tiles are given."""
    if not loops_of(module):
        return module, entries
    module = allow_impure_calls(module)
    builder = relax.BlockBuilder(module)
    bodies: dict[str, list[Entry]] = {}
    joined: set[str] = set()

    def closed(binding: relax.Binding) -> list[relax.Binding]:
        if (loop := Loop.of(binding.value)) is None:
            return [binding]
        name, types = str(loop.body.name_hint), list(binding.var.ty.fields)
        inside = [each for each in entries if each.kernel.function == name]
        whole = as_one_kernel(loop, module[loop.body], types, kernels, cores) if cores else _APART
        if isinstance(whole, Refusal):
            rule = f"loop: the virtual machine calls it in each step, since {whole.detail}"
            bodies[name] = [
                replace(e, kernel=replace(e.kernel, rules=(*e.kernel.rules, rule))) for e in inside
            ]
            return by_recursion(builder, loop, binding.var)
        symbol = f"loop_{len(kernels)}"
        kernels[symbol] = whole.function.with_attr({"global_symbol": symbol, KERNEL: True})
        bodies[name] = [Entry(_described(symbol, whole, types, [each.kernel for each in inside]))]
        joined.add(name)
        call = builder.normalize(relax.call_dps_packed(symbol, [*whole.sizes, *whole.reads], types))
        made = relax.Var("results", call.ty)
        return [
            relax.VarBinding(made, call),
            relax.VarBinding(binding.var, made if types[1:] else relax.Tuple([made])),
        ]

    def placed(entry: Entry, function: str) -> list[Entry]:
        if entry.loop is None:
            return [replace(entry, kernel=replace(entry.kernel, function=function))]
        return [each for inner in bodies.get(entry.loop, ()) for each in placed(inner, function)]

    module = rewrite_blocks(
        builder, lambda b: [relax.BindingBlock([n for old in b.bindings for n in closed(old)])]
    )
    rest = {name: function for name, function in module.functions_items() if name.name_hint not in joined}
    outer = (entry for entry in entries if entry.kernel.function not in bodies)
    ordered = [each for entry in outer for each in placed(entry, entry.kernel.function)]
    return tvm.IRModule(rest, module.attrs, module.global_infos), ordered


def _described(
    name: str, whole: LoopKernel, results: Sequence[relax.TensorType], parts: Sequence[Kernel]
) -> Kernel:
    """Its bytes and its time are those of one step."""
    return Kernel(
        name=name,
        launch=Launch(
            len(whole.sizes), tuple(map(dtype_of, whole.reads)), tuple(str(ty.dtype) for ty in results)
        ),
        operators=tuple(each for part in parts for each in part.operators),
        stages=tuple(each for part in parts for each in part.stages),
        rules=(
            *dict.fromkeys(each for part in parts for each in part.rules),
            "loop: all steps run in one launch",
        ),
        outputs=tuple(each for part in parts for each in part.outputs),
        bytes_moved=sum(part.bytes_moved for part in parts),
        bytes_written=sum(part.bytes_written for part in parts),
        estimated_seconds=sum(part.estimated_seconds for part in parts),
        tuning=tuple(each for part in parts for each in part.tuning),
    )
