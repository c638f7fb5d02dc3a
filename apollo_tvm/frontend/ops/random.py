"""Uniform numbers from a counter: two keyed rounds of an integer hash of each element's position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx

from apollo_tvm.frontend.sizes.lengths import Length, shape_expr
from relay_passes.bindings import Editor, module_bindings, packed_name, rewrite_bindings
from relay_passes.effects import FRESH_KEYS

KEYS = 2
MIXER = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))  # xor-shift, then multiply: Chris Wellons's lowbias32
RANDOM_BITS = {"float32": 24, "float16": 11, "bfloat16": 8}  # more would round up to 1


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
    keys = [tirx.Var("key", "int64") for _ in range(KEYS)]
    drawn = relax.call_pure_packed(FRESH_KEYS, ty_args=relax.ShapeType(ndim=KEYS))
    builder.match_cast(builder.emit(drawn), relax.ShapeType(keys))
    return relax.ShapeExpr(keys)


def LowerFreshKeys() -> tvm.transform.Pass:
    """Ask the operating system from the host's code, so that an exported module needs no Python."""

    def lower(editor: Editor, _: relax.Var, value: relax.Expr) -> relax.Expr | None:
        if packed_name(value) != FRESH_KEYS:
            return None
        word = tirx.decl_buffer((1,), "int64", "word", layout=None)
        fill = tirx.call_extern("int32", "getentropy", tirx.address_of(word[0]), tirx.const(8, "int64"))
        place = tirx.DeclBuffer(word, data=tirx.tvm_stack_alloca("shape", 1))
        body = tirx.stmt_seq(
            place, tirx.Evaluate(fill), tirx.Return(word[0] & tirx.const(2**32 - 1, "int64"))
        )
        function = tirx.PrimFunc([], body, tvm.ir.PrimType("int64")).with_attr("tirx.is_host_func", True)
        draw = editor.builder.add_func(function, "draw_key")
        keys = [
            editor.emit(
                relax.Call(
                    relax.ExternFunc("vm.builtin.call_tir_dyn"),
                    [draw, relax.ShapeExpr([])],
                    ty_args=[relax.AnyType()],
                ),
                "key",
            )
            for _ in range(KEYS)
        ]
        return relax.Call(relax.ExternFunc("ffi.Shape"), keys, ty_args=[value.ty])

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        values = (each.value for each in module_bindings(module))
        return rewrite_bindings(module, lower) if FRESH_KEYS in map(packed_name, values) else module

    return tvm.transform.module_pass(run, 0, "LowerFreshKeys")
