"""Let TVM's `exec_mode="compiled"` find our kernels.

In that mode a Relax function becomes machine code, which looks for a packed function only among its own
imports. Our kernels are the executable's, so there they are called through the virtual machine's table.
A pass cannot know the mode, and in bytecode the detour would hide kernels' names from profilers. So TVM's
code generator for that mode is wrapped, and changes only modules that have our plan.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from apollo_tvm.runtime.plan import PLAN
from relay_passes.bindings import entry_functions, packed_name


@cache
def support_compiled_mode() -> None:
    generate = relax._ffi_api.VMTIRCodeGen
    relax._ffi_api.VMTIRCodeGen = lambda builder, module: generate(
        builder, _through_the_table(module) if PLAN in module.attrs else module
    )


def _through_the_table(module: tvm.IRModule) -> tvm.IRModule:
    libraries = module.attrs.get("external_mods", [])

    def redirected(call: Any) -> Any:
        name = packed_name(call)
        if name is None or not any(each.implements_function(name, True) for each in libraries):
            return call
        arguments = relax.Tuple([call.op, *call.args])
        return relax.op.call_builtin_with_ctx("vm.builtin.invoke_closure", arguments, ty_args=[call.ty])

    module = module.clone()
    for name, function in entry_functions(module):
        changed = tvm_ffi.structural_map(function, (relax.Call, redirected))
        module[name] = relax.BlockBuilder().normalize(changed)
    return module
