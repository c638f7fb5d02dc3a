"""Give each reader of a narrow weight its own copy of the steps that widen it."""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import relax

from relay_passes.bindings import Editor, is_constant, op_name, rewrite_bindings
from relay_passes.expr.parse import dtype_of

_NARROW = ("int8", "uint8", "float16", "bfloat16")
_STEPS = ("astype", "add", "subtract", "multiply", "reshape", "permute_dims", "expand_dims", "squeeze")


def OwnDecoding() -> tvm.transform.Pass:
    """Before: `w = float(levels) * scale; x = w[ids]; ...; y = h @ w`
    After:  `w = float(levels) * scale; x = w[ids]; ...; v = float(levels) * scale; y = h @ v`

    Between two sub-graphs, the wide weight would be stored in every call.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chains: dict[relax.Var, set[relax.Var]] = {}  # each step, with those before it
        taken: set[relax.Var] = set()

        def copied(editor: Editor, value: relax.Expr, copies: dict[relax.Var, relax.Var]) -> relax.Expr:
            def own(step: relax.Var) -> relax.Var:
                if step in chains and step not in copies:
                    copies[step] = editor.emit(copied(editor, editor.values[step], copies), step.name)
                return copies.get(step, step)

            return tvm_ffi.structural_map(value, (relax.Var, own), order="pre")

        def rewrite(editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
            if (name := op_name(value)) is None:
                return None
            operands = value.args[1].fields if name == "call_tir" else value.args
            tensors = [each for each in operands if isinstance(each.ty, relax.TensorType)]
            steps = {step for each in tensors for step in chains.get(each, ())}
            if name in (*_STEPS, "call_tir") and all(is_constant(x) or x in chains for x in tensors):
                starts = any(is_constant(each) and dtype_of(each) in _NARROW for each in tensors)
                if (starts and len(tensors) == 1) or (steps and name in _STEPS):
                    chains[variable] = steps | {variable}
                    return None
            is_shared = not taken.isdisjoint(steps)
            taken.update(steps)
            return copied(editor, value, {}) if is_shared else None

        return rewrite_bindings(module, rewrite)

    return tvm.transform.module_pass(run, 0, "OwnDecoding")
