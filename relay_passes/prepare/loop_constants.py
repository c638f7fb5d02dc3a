"""Move the constants that a loop reads into its body, so that its weights are packed like any others."""

from __future__ import annotations

from dataclasses import replace

import tvm
from tvm import relax

from relay_passes.bindings import Editor, is_known, rewrite_bindings
from relay_passes.nodes import Loop, loops_of
from relay_passes.simplify import Simplify


def BindLoopConstants() -> tvm.transform.Pass:
    """An exporter may build a recurrent weight from slices, which makes it a constant only once folded."""

    def bind(editor: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
        if (loop := Loop.of(value)) is None or not any(map(is_known, loop.captured)):
            return None
        body = relax.utils.copy_with_new_vars(editor.module[loop.body])
        pairs = zip(body.params[1 + len(loop.states) :], loop.captured, strict=True)
        bound = body.bind_params({parameter: each for parameter, each in pairs if is_known(each)})
        name = editor.builder.add_func(bound.without_attr("global_symbol"), "loop")
        others = [each for each in loop.captured if not is_known(each)]
        return replace(loop, body=name, captured=others).call(variable.ty.fields)

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        while any(is_known(each) for loop in loops_of(module) for each in loop.captured):
            old = {loop.body for loop in loops_of(module)}
            module = rewrite_bindings(module, bind)
            for name in old - {loop.body for loop in loops_of(module)}:
                del module[name]
            module = Simplify()(module)
        return module

    return tvm.transform.module_pass(run, 0, "BindLoopConstants")
