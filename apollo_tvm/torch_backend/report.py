"""Tell the user what runs in PyTorch."""

from __future__ import annotations

import logging
from collections import Counter

from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Plan

LIBRARY = "PyTorch's library"  # how the reason starts when a fallback was a choice
_log = logging.getLogger("apollo_tvm")


def report(plan: Plan, options: Options) -> None:
    if options.on_plan:
        options.on_plan(plan)
    for (name, why), count in Counter((each.name, each.fallback) for each in plan.fallbacks).items():
        level = logging.INFO if str(why).startswith(LIBRARY) else logging.WARNING
        _log.log(level, "%s runs in PyTorch (%d in this graph): %s", name, count, why)
