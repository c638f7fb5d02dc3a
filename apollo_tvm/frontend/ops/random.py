"""Uniform numbers from a counter: two keyed rounds of an integer hash of each element's position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx

from apollo_tvm.frontend.digest import digest
from apollo_tvm.frontend.ops.random_bits import KEYS, MIXER
from apollo_tvm.frontend.sizes.lengths import Length, shape_expr
from relay_passes.bindings import Editor, module_bindings, packed_name, rewrite_bindings
from relay_passes.effects import FRESH_KEYS
from relay_passes.expr.index import Index, Size

_STEPS = (0x61C88647, 0x3C6EF373)  # odd, and small enough that a multiple of one fits an int64
_COUNTER = """
@{name}.count = internal global i64 0
define i64 @{name}() {{
  %old = atomicrmw add ptr @{name}.count, i64 1 monotonic
  ret i64 %old
}}
"""


def uniform(builder: relax.BlockBuilder, keys: relax.Expr, shape: Sequence[Length], bits: int) -> relax.Expr:
    """Multiples of `2 ** -bits` below 1, as float32. `keys` is a tensor or a shape."""

    def word(value: int) -> Any:
        return tirx.const(value, "uint32")

    def mixed(x: Any) -> Any:
        for shift, factor in MIXER:
            x = (x ^ x >> word(shift)) * word(factor)
        return x

    def compute(key: Any, lengths: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            position = tirx.const(0, "int64")
            for at, extent in zip(i, lengths, strict=True):
                position = position * extent + at
            low, high = (tirx.Cast("uint32", part) for part in (position, position // (1 << 32)))
            state = mixed(mixed(low ^ key[0].astype("uint32")) + key[1].astype("uint32") + high)
            return (state >> word(32 - bits)).astype("int32").astype("float32") * tirx.const(
                2.0**-bits, "float32"
            )

        return te.compute(lengths, element, "uniform")

    return builder.call_te(compute, keys, shape_expr(shape), primfunc_name_hint="uniform")


def fresh_keys(builder: relax.BlockBuilder) -> relax.Expr:
    """Other ones in each call. They are sizes, which reach a kernel on any device without a copy."""
    return shape_expr(_drawn(builder, KEYS))


def counted_keys(builder: relax.BlockBuilder, first: Sequence[int], counter: str) -> relax.Expr:
    """`first`, and then other ones each time that the counter of this name is read."""
    (count,) = _drawn(builder, 1, tvm.ir.StringImm(f"apollo_draws_{digest([counter])[:16]}"))
    return shape_expr([count * step + key for step, key in zip(_STEPS, first, strict=True)])


def _drawn(builder: relax.BlockBuilder, count: int, *counter: relax.Expr) -> list[Index]:
    words = [tirx.Var("key", "int64") for _ in range(count)]
    drawn = relax.call_pure_packed(FRESH_KEYS, *counter, ty_args=relax.ShapeType(ndim=count))
    builder.match_cast(builder.emit(drawn), relax.ShapeType(words))
    return [Size(word).index for word in words]


def _word_source(counter: str | None) -> tirx.PrimFunc:
    """A function of the host that returns 32 bits: a counter's, or else the operating system's."""
    mask = tirx.const(2**32 - 1, "int64")
    if counter:
        counted = tirx.Return(tirx.call_extern("int64", counter) & mask)
        body = tirx.AttrStmt(
            0, "pragma_import_llvm", tvm.ir.StringImm(_COUNTER.format(name=counter)), counted
        )
    else:
        word = tirx.decl_buffer((1,), "int64", "word", layout=None)
        fill = tirx.call_extern("int32", "getentropy", tirx.address_of(word[0]), tirx.const(8, "int64"))
        place = tirx.DeclBuffer(word, data=tirx.tvm_stack_alloca("shape", 1))
        body = tirx.stmt_seq(place, tirx.Evaluate(fill), tirx.Return(word[0] & mask))
    return tirx.PrimFunc([], body, tvm.ir.PrimType("int64")).with_attr("tirx.is_host_func", True)


def LowerFreshKeys() -> tvm.transform.Pass:
    """Draw the keys in the host's code, so that an exported module needs no Python."""

    def lower(editor: Editor, _: relax.Var, value: relax.Expr) -> relax.Expr | None:
        if packed_name(value) != FRESH_KEYS:
            return None
        counter = next((each.value for each in value.args if isinstance(each, tvm.ir.StringImm)), None)
        operands = [editor.builder.add_func(_word_source(counter), "draw_key"), relax.ShapeExpr([])]
        callee, types = relax.ExternFunc("vm.builtin.call_tir_dyn"), [relax.AnyType()]
        keys = [editor.emit(relax.Call(callee, operands, ty_args=types), "key") for _ in range(value.ty.ndim)]
        return relax.Call(relax.ExternFunc("ffi.Shape"), keys, ty_args=[value.ty])

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        values = (each.value for each in module_bindings(module))
        return rewrite_bindings(module, lower) if FRESH_KEYS in map(packed_name, values) else module

    return tvm.transform.module_pass(run, 0, "LowerFreshKeys")
