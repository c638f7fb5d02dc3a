"""Transcendental functions as polynomials, within 4 ulp of the true value.

LLVM would call the C library once for each lane. Coefficients are minimax fits, lowest power first, of the
function and on the interval that each name's comment gives.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from apollo_tvm.mdh.streaming.form import DECAY
from apollo_tvm.targets.cpu.codegen.functions import circular, double, single
from relay_passes.expr.scalar import Apply, Scalar
from relay_passes.expr.term import Term


@cache
def polynomials(avx512: bool, has_fma: bool) -> Callable[[Term], Term]:
    """A rewrite that replaces calls. On one CPU, vectors of every width give the same bits."""
    singles: dict[str, Callable[..., Scalar]] = {
        "exp": partial(single.exp, avx512=avx512),
        DECAY: single.decay,
        "log": single.log,
        "tanh": single.tanh,
        "sigmoid": single.sigmoid,
        "erf": single.piecewise_erf if avx512 else single.erf,
        "pow": double.power_of_singles,
        "mod": double.remainder_of_singles,
        "fmod": double.remainder_of_singles,
        "atan": circular.atan,
        "asin": circular.asin,
        "acos": circular.acos,
    }
    if has_fma:  # without it, taking off a multiple of π loses the digits
        singles.update(sin=circular.sin, cos=circular.cos, tan=circular.tan)
    doubles: dict[str, Callable[..., Scalar]] = {
        "exp": double.exp,
        "log": double.log,
        "tanh": double.tanh,
        "sigmoid": double.sigmoid,
    }
    functions = {"float32": singles, "float64": doubles}

    def replace(term: Term) -> Term:
        if isinstance(term, Apply) and term.op in functions.get(term.dtype, ()):
            return functions[term.dtype][term.op](*term.operands)
        return single.small_rounding(term)

    return replace
