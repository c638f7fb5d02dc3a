"""The cache's keys: a hash of everything that compiled code depends on."""

from __future__ import annotations

import tvm
from tvm import tirx

from apollo_tvm.build.release import COMPILER
from apollo_tvm.frontend.digest import digest
from apollo_tvm.options import Options
from apollo_tvm.targets.target import Target


def model_key(source: bytes, target: Target, options: Options) -> str:
    """Whatever else comes to steer the planner belongs in this list."""
    context = str(tvm.transform.PassContext.current())  # TVM's own passes obey the caller's
    return digest(
        [
            COMPILER,
            source,
            *target.fingerprint(),
            repr((options.layers, options.tuning, options.measure, options.weights, options.state or {})),
            context,
        ]
    )


def kernel_key(function: tirx.PrimFunc, target: Target) -> str:
    """The function is already scheduled, so nothing that steers the planner matters."""
    return digest([COMPILER, tvm.ir.save_json(function.without_attr("global_symbol")), str(target.spec)])
