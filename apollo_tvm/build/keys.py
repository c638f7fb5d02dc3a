"""The cache's keys: a hash of everything that compiled code depends on."""

from __future__ import annotations

import tvm
from tvm import tirx

from apollo_tvm.build.release import COMPILER
from apollo_tvm.frontend.digest import digest
from apollo_tvm.options import Options
from apollo_tvm.targets.target import STRUCTURE, Target


def model_key(source: bytes, target: Target, options: Options) -> str:
    """Whatever else comes to steer the planner belongs in this list."""
    context = str(tvm.transform.PassContext.current())  # TVM's own passes obey the caller's
    return digest(
        [
            COMPILER,
            source,
            *target.fingerprint(),
            repr((options.layers, options.tuning, options.measure, options.weights, options.state or {})),
            repr((options.skip_padding, options.skip_work, options.state_dtype)),
            context,
        ]
    )


def kernel_key(function: tirx.PrimFunc, target: Target) -> str:
    """A kernel is told by what it was written from, where that is known: serialising it takes far longer."""
    if STRUCTURE in function.attrs:
        may_alias = "tirx.noalias" not in function.attrs
        return digest([COMPILER, str(function.attrs[STRUCTURE]), str(may_alias), *target.fingerprint()])
    return digest([COMPILER, tvm.ir.save_json(function.without_attr("global_symbol")), str(target.spec)])
