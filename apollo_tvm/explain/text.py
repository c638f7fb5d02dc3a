"""A plan as plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rich.filesize import decimal

from apollo_tvm.runtime.plan import HIT, Kernel, Plan

Times = Sequence[float | None] | None


def summary(plan: Plan) -> str:
    count, distinct = len(plan.kernels), len({kernel.name for kernel in plan.kernels})
    operators = len({operator for kernel in plan.kernels for operator in kernel.operators})
    fallbacks = Counter(kernel.operators[0].op for kernel in plan.fallbacks)
    left = ", ".join(f"{n} {op}" for op, n in fallbacks.items()) or "none"
    kernels = f"{_counted(count, 'kernel')} ({distinct} distinct)"
    return f"{_counted(operators, 'primitive')} in {kernels}; on TVM's own code: {left}{_tuning(plan)}"


def _tuning(plan: Plan) -> str:
    misses = "".join(f"; {count} missed: {why}" for why, count in plan.tuning.items() if why != HIT)
    hits = (
        f"; tuning log: {plan.tuning.get(HIT, 0)} of {_counted(sum(plan.tuning.values()), 'tile loop')} hit"
    )
    return hits + misses if plan.tuning else ""


def headline(kernel: Kernel, seconds: float | None) -> str:
    parts = [kernel.form] + [f"{decimal(kernel.bytes_moved)} moved"] * (not kernel.fallback)
    return ", ".join(parts + ([] if seconds is None else [f"{seconds * 1e6:,.0f} µs"]))


def facts(kernel: Kernel) -> Iterator[tuple[str, str]]:
    """What there is to say about a kernel, as labelled lines."""
    yield "operators", ", ".join(f"{operator.name} = {operator.op}" for operator in kernel.operators)
    if kernel.fallback:
        yield "fallback", kernel.fallback
    for stage in kernel.stages:
        yield "stage", f"{stage.form} over {stage.space or 'one point'}; tile: {stage.tile}"
        yield "", stage.mdh
    if kernel.stages:
        missed = dict.fromkeys(f"; the tuning log missed: {why}" for why in kernel.tuning if why != HIT)
        yield "chosen by", kernel.chosen_by + "".join(missed)
    if kernel.rules:
        yield "rules", "; ".join(kernel.rules)
    for boundary in kernel.boundaries:
        yield "not fused", f"with the producer of {boundary.tensor} ({boundary.code}): {boundary.detail}"


def render_text(plan: Plan, seconds: Times, sources: Mapping[str, str]) -> str:
    lines, unprinted = [], dict(sources)
    for number, kernel in enumerate(plan.kernels):
        lines.append(f"{number + 1}. {kernel.name}: {headline(kernel, seconds[number] if seconds else None)}")
        lines += [f"   {label:<10} {text}" for label, text in facts(kernel)]
        lines += [unprinted.pop(kernel.name, ""), ""] if kernel.name in unprinted else [""]
    total = f"; {sum(filter(None, seconds)) * 1e3:.3f} ms in kernels" if seconds else ""
    return "\n".join([*lines, summary(plan) + total])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
