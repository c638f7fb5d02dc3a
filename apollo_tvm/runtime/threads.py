"""Size TVM's thread pool, which by itself takes half the cores."""

from __future__ import annotations

import os

import tvm

from apollo_tvm.hardware import core_count, usable_cpus

_SHARE_LISTED_CPUS = -3


def use_all_cores() -> None:
    """Applies to the calling thread's pool. TVM's own `TVM_NUM_THREADS` takes precedence."""
    if "TVM_NUM_THREADS" not in os.environ:
        configure = tvm.get_global_func("runtime.config_threadpool")
        configure(_SHARE_LISTED_CPUS, core_count(), [str(cpu) for cpu in usable_cpus()])
