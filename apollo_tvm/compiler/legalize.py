"""Legalize with TVM's own code, or say which operators it has none for."""

from __future__ import annotations

import tvm
from tvm import relax, tirx

from apollo_tvm.errors import FIX_SHAPES, ModelError
from relay_passes import Legalize
from relay_passes.bindings import known_shape, module_bindings, op_name


def LegalizeOrRefuse() -> tvm.transform.Pass:
    """Some of TVM's operators are written for fixed lengths only, and fail without saying so."""

    def fails_for_open_sizes(module: tvm.IRModule, call: relax.Expr) -> bool:
        if op_name(call) is None or call.op.get_attr("FLegalize") is None:
            return False
        if all(isinstance(n, tirx.IntImm) for each in call.args for n in known_shape(each) or ()):
            return False
        try:
            call.op.get_attr("FLegalize")(relax.BlockBuilder(module), call)
        except (ValueError, TypeError):
            return True
        return False

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        try:
            return Legalize()(module)
        except (ValueError, TypeError) as error:
            bindings = module_bindings(module)
            failed = [
                f"{op_name(b.value)} {b.var.name!r}"
                for b in bindings
                if fails_for_open_sizes(module, b.value)
            ]
            if not failed:
                raise
            raise ModelError(
                f"TVM has no code for {', '.join(failed)} at open sizes; {FIX_SHAPES}"
            ) from error

    return tvm.transform.module_pass(run, 0, "LegalizeOrRefuse")
