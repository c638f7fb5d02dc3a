"""Give each reader of a narrow weight its own copy of the steps that widen it."""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import relax

from relay_passes.bindings import Editor, op_name, operands_of, rewrite_bindings
from relay_passes.decoding import Decodings


def OwnDecoding() -> tvm.transform.Pass:
    """Before: `w = float(levels) * scale; x = w[ids]; ...; y = h @ w`
    After:  `w = float(levels) * scale; x = w[ids]; ...; v = float(levels) * scale; y = h @ v`

    Between two sub-graphs, the wide weight would be stored in every call.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chains, taken = Decodings(module).steps, set[relax.Var]()

        def copied(editor: Editor, value: relax.Expr, copies: dict[relax.Var, relax.Var]) -> relax.Expr:
            def own(step: relax.Var) -> relax.Var:
                if step in chains and step not in copies:
                    copies[step] = editor.emit(copied(editor, editor.values[step], copies), step.name)
                return copies.get(step, step)

            return tvm_ffi.structural_map(value, (relax.Var, own), order="pre")

        def rewrite(editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
            if variable in chains or op_name(value) is None:
                return None
            steps = {step for each in operands_of(value) if each in chains for step in chains[each]}
            is_shared = not taken.isdisjoint(steps)
            taken.update(steps)
            return copied(editor, value, {}) if is_shared else None

        return rewrite_bindings(module, rewrite) if chains else module

    return tvm.transform.module_pass(run, 0, "OwnDecoding")
