"""Keep the names of a model's tensors and dimensions from breaking the generated CUDA."""

from __future__ import annotations

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

_IDENTIFIER = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)  # TVM replaces dots itself


def PlainNames() -> tvm.transform.Pass:
    """Before: `/layer/out:0[i] = ...`. After: `v__layer_out_0[i] = ...`. TVM prints any name as it is."""
    return tirx.transform.prim_func_pass(_rename, opt_level=0, name="PlainNames")


def _rename(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    renamed: dict[tirx.Var, tirx.Var] = {}

    def plain(old: tirx.Var) -> tirx.Var:
        if old not in renamed:
            name, ty = str(old.name), tvm_ffi.structural_map(old.ty, (tirx.Var, plain), order="pre")
            if not _IDENTIFIER.fullmatch(name):
                name = "v_" + re.sub(r"\W", "_", name, flags=re.ASCII)
            renamed[old] = old if name == old.name and ty.same_as(old.ty) else tirx.Var(name, ty)
            renamed[renamed[old]] = renamed[old]
        return renamed[old]

    return tvm_ffi.structural_map(function, (tirx.Var, plain), order="pre")
