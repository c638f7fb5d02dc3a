"""`apollo_tvm.explain`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from apollo_tvm.build.cache import open_cache
from apollo_tvm.codegen.tensor_expression import TensorExpression
from apollo_tvm.compiler.entries import checked_options
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.compiler.planner import Hooks
from apollo_tvm.compiler.subjects import open_subject
from apollo_tvm.errors import InputError
from apollo_tvm.explaining import profile as profiling
from apollo_tvm.explaining.page import render_page
from apollo_tvm.explaining.text import render_text
from apollo_tvm.explaining.timings import Profile
from apollo_tvm.frontend.sources import Examples, Shapes, Source
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.measure.measuring import calibrated
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.model_file import is_saved_model, read_program
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.threads import thread_count
from apollo_tvm.targets import target_of
from apollo_tvm.targets.target import KERNEL, Target
from relay_passes.refusal import Refusal

_OF_ANY_MODEL = "threads", "cache", "measure"  # the options that do not ask for another plan


@dataclass(frozen=True, repr=False)
class Explanation:
    """`str` of it is the text, and Jupyter shows the page."""

    plan: Plan
    _title: str
    _computations: Sequence[Computation | None]
    _profile: Profile | None
    _sources: Mapping[str, str] | None

    def __repr__(self) -> str:
        return render_text(self.plan, self._profile, self._sources or {})

    def to_html(self, title: str | None = None) -> str:
        return render_page(title or self._title, self.plan, self._profile, self._sources or {})

    def _repr_html_(self) -> str:
        """In a frame, since the page's styles would change the notebook's."""
        page = self.to_html().replace("<title>", '<base href="about:srcdoc"><title>', 1)
        return f'<iframe srcdoc="{escape(page)}" style="width: 100%; height: 640px; border: 0"></iframe>'

    def to_json(self) -> str:
        """The plan, with the times, bounds and code that were asked for."""
        data = json.loads(self.plan.to_json())
        for kernel, timing in zip(
            data["kernels"], self._profile.timings if self._profile else (), strict=False
        ):
            bound = timing.bound if timing else None
            kernel["measured_seconds"] = timing and timing.seconds
            kernel["bound_by"], kernel["bound_seconds"] = (bound.by, bound.seconds) if bound else (None, None)
        return json.dumps(data | ({} if self._sources is None else {"sources": self._sources}), indent=1)

    def te(self, name: str) -> list[Any]:
        """A kernel's stages in their canonical form, as the arguments of `te.create_prim_func`."""
        known = {
            k.name: c for k, c in reversed(list(zip(self.plan.kernels, self._computations, strict=True))) if c
        }
        if name not in known:
            raise ValueError(
                f"no kernel named {name!r} has stages; those that do are {', '.join(reversed(known))}"
            )
        if isinstance(expression := TensorExpression.of(known[name]), Refusal):
            raise ValueError(f"{name} is no TE: {expression.detail}")
        return expression.arguments


def explain(
    source: Source | Model,
    example_inputs: Examples = None,
    target: str | tvm.target.Target = "cpu",
    layers: int = 3,
    *,
    shapes: Shapes = None,
    profile: bool = False,
    code: str | None = None,
    keep_open: bool = False,
    **named: Any,
) -> Explanation:
    """Every kernel: its operators, MDH, tile and bytes, and why it ends where it does.

    It takes what `compile` takes, and a module with functions of any name. `profile` runs the model, and adds
    each kernel's time and what bounds it. `code` adds each one's code, as `tir`, `llvm`, `asm` or `cuda`.
    With `keep_open` it is planned with open dimensions, as it is deployed, and the examples only run it.
    A `Model` or a saved file is explained as it was compiled.
    """
    options = checked_options("explain", layers, named)
    if isinstance(source, Model) or is_saved_model(source):
        if code or layers != 3 or any(value for name, value in named.items() if name not in _OF_ANY_MODEL):
            raise InputError(
                "the model is already compiled: explain its source for its code, or for other options"
            )
        return _of_compiled(source, example_inputs, shapes, options.threads, profile)
    chosen = target_of(target, options)
    if code not in (None, *(suitable := ("tir", *chosen.languages))):
        raise InputError(
            f"a {chosen.name} target has no language {code!r}; choose from {', '.join(suitable)}"
        )
    if profile:
        chosen.require_here()
    subject, launches = (
        open_subject(source, example_inputs, shapes, options, keep_open),
        list[profiling.Launch](),
    )
    fused = fuse(subject.module, chosen, options, Hooks(launch=lambda *launch: launches.append(launch)))
    found = None
    if profile:
        measured = calibrated(chosen, open_cache(options.cache)) if chosen.can_be_timed else chosen
        found = profiling.profile(subject, fused, measured, launches)
    sources = None if code is None else _sources(fused, chosen, code)
    return Explanation(Plan.of(fused), subject.name, [each for each, _ in launches], found, sources)


def _of_compiled(
    source: Any, examples: Any, shapes: Shapes, threads: int | None, profile: bool
) -> Explanation:
    is_open = isinstance(source, Model)
    model = source if is_open else Model(read_program(Path(source), shared=True), thread_count(threads))
    found, signature = None, model._program.signature
    if profile:
        examples = [examples] if hasattr(examples, "shape") else examples
        examples = signature.fixed(None, shapes).made_up() if examples is None else examples
        arrays = signature.ordered((), examples) if isinstance(examples, Mapping) else examples
        found = profiling.profile_compiled(model, arrays)
    title = "Model" if is_open else Path(source).name
    return Explanation(model.plan, title, [None] * len(model.plan.kernels), found, None)


def _sources(fused: tvm.IRModule, target: Target, language: str) -> dict[str, str]:
    """What TVM builds is shown as TIR."""
    return {
        str(name.name_hint): target.source(function, language)
        if language != "tir" and KERNEL in function.attrs
        else function.script()
        for name, function in fused.functions_items()
        if isinstance(function, tirx.PrimFunc)
    }
