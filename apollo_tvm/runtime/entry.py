"""Check an input once: `Model` does it, with better messages than the virtual machine's."""

from __future__ import annotations

import tvm
from tvm import relax, tirx

from relay_passes.bindings import known_shape

_CHECKS = ("vm.builtin.check_tensor_info", "vm.builtin.match_shape")


def SkipEntryChecks() -> tvm.transform.Pass:
    """Drop main's checks of inputs of fixed shape. Those of other inputs also bind the sizes."""

    def skip(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        main = module["main"]
        fixed = {p for p in main.params if all(isinstance(n, tirx.IntImm) for n in known_shape(p) or [None])}

        def needed(binding: relax.Binding) -> bool:
            callee = getattr(binding.value, "op", None)
            return getattr(callee, "global_symbol", None) not in _CHECKS or binding.value.args[0] not in fixed

        blocks = [relax.BindingBlock(list(filter(needed, block.bindings))) for block in main.body.blocks]
        body = relax.SeqExpr(blocks, main.body.body)
        builder = relax.BlockBuilder(module)
        function = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
        builder.update_func(module.get_global_var("main"), builder.normalize(function))
        return builder.get()

    return tvm.transform.module_pass(skip, 0, "SkipEntryChecks")
