"""A plan as plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from rich.filesize import decimal

from apollo_tvm.explaining.timings import SLOW, Profile, Timing
from apollo_tvm.runtime.plan import HIT, OURS, Kernel, Plan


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


def headline(kernel: Kernel, timing: Timing | None) -> str:
    moved = timing.bound.demand.byte_count if timing and timing.bound else kernel.bytes_moved
    parts = [kernel.form] + [f"{decimal(int(moved))} moved"] * (not kernel.fallback)
    return ", ".join(parts + ([] if timing is None else [f"{timing.seconds * 1e6:,.0f} µs"]))


def about_bound(timing: Timing | None) -> str | None:
    if timing is None or (bound := timing.bound) is None:
        return None
    rates = (amount / timing.seconds / 1e9 for amount in (bound.demand.operations, bound.demand.byte_count))
    return (
        f"{bound.by}, at {bound.seconds * 1e6:,.1f} µs; it takes {timing.seconds / bound.seconds:.1f}× that, "
        + "with {:.3g} GFLOP/s and {:.3g} GB/s".format(*rates)
    )


def facts(kernel: Kernel, timing: Timing | None) -> Iterator[tuple[str, str]]:
    """What there is to say about a kernel, as labelled lines."""
    if bound := about_bound(timing):
        yield "bound by", bound
    yield "operators", ", ".join(f"{operator.name} = {operator.op}" for operator in kernel.operators)
    if kernel.fallback:
        yield "fallback", kernel.fallback
    for stage in kernel.stages:
        yield "stage", f"{stage.form} over {stage.space or 'one point'}; tile: {stage.tile}"
        yield "", stage.mdh
    if kernel.stages and kernel.scheduled_by != OURS:
        yield "schedule", f"by {kernel.scheduled_by}"
    if kernel.stages and kernel.scheduled_by.startswith(OURS):
        missed = dict.fromkeys(f"; the tuning log missed: {why}" for why in kernel.tuning if why != HIT)
        yield "chosen by", kernel.chosen_by + "".join(missed)
    if kernel.rules:
        yield "rules", "; ".join(kernel.rules)
    yield from (("needed", note) for note in kernel.skipped)
    for boundary in kernel.boundaries:
        yield "not fused", f"with the producer of {boundary.tensor} ({boundary.code}): {boundary.detail}"


def names_functions(plan: Plan) -> bool:
    return any(kernel.function != "main" for kernel in plan.kernels)


def slowest(plan: Plan, profile: Profile) -> list[str]:
    """A line for each kernel whose launches take a noticeable share of the time."""
    launches: dict[tuple[str, str], list[Timing]] = {}
    for kernel, timing in zip(plan.kernels, profile.timings, strict=True):
        launches.setdefault((kernel.function, kernel.name), []).extend([timing] if timing else [])
    shares = {key: sum(t.seconds for t in each) / (profile.seconds or 1) for key, each in launches.items()}
    forms, lines = {kernel.name: kernel.form for kernel in plan.kernels}, []
    for function, name in sorted(
        (key for key in shares if shares[key] >= SLOW), key=lambda key: -shares[key]
    ):
        each = sorted(launches[function, name], key=lambda timing: timing.seconds)
        bound = about_bound(each[len(each) // 2])
        label = name + f" in {function}" * names_functions(plan) + f" × {len(each)}" * (len(each) > 1)
        verdict = f"bound by {bound}" if bound else forms[name].replace("fallback", "on TVM's own code")
        lines.append(f"{shares[function, name]:4.0%}  {label}: {verdict}")
    return lines + [f"not timed: {why}" for why in profile.not_run]


def render_text(plan: Plan, profile: Profile | None, sources: Mapping[str, str]) -> str:
    lines, unprinted, function = [], dict(sources), None if names_functions(plan) else "main"
    for number, kernel in enumerate(plan.kernels):
        if function != (function := kernel.function):
            lines += [f"function {function}", ""]
        timing = profile.timings[number] if profile else None
        lines.append(f"{number + 1}. {kernel.name}: {headline(kernel, timing)}")
        lines += [f"   {label:<10} {text}" for label, text in facts(kernel, timing)]
        lines += [unprinted.pop(kernel.name, ""), ""] if kernel.name in unprinted else [""]
    lines += [*plan.skipped, *plan.notes, ""] * bool(plan.skipped or plan.notes)
    if profile is None:
        return "\n".join([*lines, summary(plan)])
    total = f"{summary(plan)}; {profile.seconds * 1e3:.3f} ms in kernels"
    return "\n".join([*lines, *slowest(plan, profile), "", total])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
