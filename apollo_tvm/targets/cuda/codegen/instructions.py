"""TIR for the scalar operations that CUDA C spells differently from LLVM."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from apollo_tvm.codegen import instructions as common
from apollo_tvm.codegen.instructions import Expr, Name
from apollo_tvm.mdh.streaming.form import DECAY
from apollo_tvm.targets.cuda.tensor_cores import NEAREST_TF32
from relay_passes.expr.scalar import EXACT_FUNCTIONS, HALF_TYPES, is_float

_WRAPPING = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "shift_left": tirx.LShift}


def storage_type(dtype: str) -> str:
    """Halves travel as their bits, which spares NVRTC the half-precision headers."""
    return "uint16" if dtype == "float16" else common.storage_type(dtype)


def number(value: float, dtype: str) -> Expr:
    if dtype != "float64":
        return common.number(value, dtype)
    # TVM prints a double with 15 decimals, so 1e-20 would become 0.
    bits = common.number(np.float64(value).view(np.int64).item(), "int64")
    return tirx.call_pure_extern(dtype, "apollo::bits_as<double>", bits)


def from_storage(value: Expr, dtype: str) -> Expr:
    if dtype in HALF_TYPES:
        return tirx.call_pure_extern("float32", f"apollo::from_{dtype}", value)
    return common.from_storage(value, dtype)


def to_storage(value: Expr, dtype: str) -> Expr:
    if dtype in HALF_TYPES:
        return tirx.call_pure_extern("uint16", f"apollo::to_{dtype}", value)
    return common.to_storage(value, dtype)


def instruction(op: str, dtype: str, operands: Sequence[Expr], name: Name) -> Expr:
    first = operands[0]
    if op in ("min", "max") and dtype == "float32":  # C's own drop NaN
        return tirx.call_pure_extern(dtype, f"apollo::{op}imum", *operands)
    if op in ("min", "max") and dtype != "bool":
        wins = (tirx.LT if op == "min" else tirx.GT)(*operands)
        if is_float(dtype):
            wins = tirx.Or(wins, common.instruction("isnan", "bool", [first], name))
        return tirx.Select(wins, *operands)
    if op in (DECAY, NEAREST_TF32):
        return tirx.call_pure_extern(dtype, f"apollo::{op}", *operands)
    if op == "mul" and is_float(dtype):
        return tirx.call_pure_extern(dtype, "apollo::product", *operands)
    if op in _WRAPPING and "int" in dtype:  # in C only unsigned arithmetic may overflow
        unsigned = [common.convert(operand, "uint64" if "64" in dtype else "uint32") for operand in operands]
        return common.convert(_WRAPPING[op](*unsigned), dtype)
    if op in EXACT_FUNCTIONS and op != "isnan":
        return tirx.call_pure_extern(dtype, op + "f" * (dtype == "float32"), *operands)
    if op.startswith("round_"):
        half = op.removeprefix("round_")
        return from_storage(name(to_storage(first, half)), half)
    if op == "cast" and is_float(common.split_type(first)[0]) and dtype[-1] in "68" and "int" in dtype:
        return common.convert(common.convert(first, "int32"), dtype)  # wrap as CPUs do; CUDA would saturate
    return common.instruction(op, dtype, operands, name)
