"""torch's symbolic sizes as ours, with the conditions under which a program was exported."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind

from apollo_tvm.frontend.torch.traced import expression
from relay_passes.expr.index import Index, as_index, greatest, least, product, total


def _floor_divide(pair: Sequence[Index]) -> Index:
    """Our quotients have positive divisors."""
    numerator, divisor = pair
    if divisor.never_negative:
        return numerator // divisor
    if (whole := numerator.exact_quotient(divisor)) is not None:
        return whole
    if (-divisor).never_negative:
        return -numerator // -divisor
    sign = 1 - 2 * least(greatest(-divisor, 0), 1)
    return numerator * sign // greatest(greatest(divisor, -divisor), 1)


_FUNCTIONS = {
    "Add": total,
    "Mul": product,
    "Min": functools.partial(functools.reduce, least),
    "Max": functools.partial(functools.reduce, greatest),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), lambda pair: pair[0] - _floor_divide(pair) * pair[1]),
}
_ASSUMED = 2  # torch traces as if no size were 0 or 1, and yet lets a program run at those sizes


@dataclass(frozen=True)
class Symbols:
    lengths: Mapping[Any, Index]

    def index(self, size: Any) -> Index:
        expr = expression(size)
        if expr.is_Integer:
            return as_index(int(expr))
        if expr in self.lengths:
            return self.lengths[expr]
        kind = type(expr).__name__
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return product([self.index(expr.args[0])] * int(expr.args[1]))
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt") and (ratio := self._ratio(expr.args[0])):
            return ratio[0].ceildiv(ratio[1]) if kind == "CeilToInt" else ratio[0] // ratio[1]
        if kind not in _FUNCTIONS:
            raise NotImplementedError(f"{expr} is not integer arithmetic on the inputs' sizes")
        if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") and expr.args[1].is_positive:
            numerator, divisor = map(self.index, expr.args)  # torch may know more about its sign than we do
            return numerator // divisor if "Div" in kind else numerator % divisor
        return _FUNCTIONS[kind]([self.index(part) for part in expr.args])  # type: ignore[operator]

    def _ratio(self, expr: Any) -> tuple[Index, Index] | None:
        """A float that is a quotient of lengths, or a length times so few bits that the product is exact."""
        factor, rest = expr.as_coeff_Mul()
        numerator, denominator = float(factor).as_integer_ratio()
        kind = type(rest).__name__
        if kind not in ("ToFloat", "IntTrueDiv") or not 0 < numerator < 1 << 16:
            return None
        if kind == "IntTrueDiv" and (factor != 1 or not rest.args[1].is_positive):
            return None
        length, *divisor = map(self.index, rest.args)
        is_natural = length.never_negative or rest.args[0].is_nonnegative
        return (length * numerator, product(divisor) * denominator) if is_natural else None

    def bounds(self, condition: Any) -> Iterator[tuple[Index, Index]]:
        """Pairs `low <= high` that together say `condition`."""
        expr = expression(condition)
        if isinstance(expr, sympy.And):
            yield from (pair for part in expr.args for pair in self.bounds(part))
        elif expr is not sympy.true and not (isinstance(expr, sympy.Ne) and expr.rhs in range(_ASSUMED)):
            yield as_index(0), self._slack(expr)

    def _slack(self, expr: Any) -> Index:
        """A number that is negative just where `expr` is false."""
        if isinstance(expr, sympy.And | sympy.Or):
            return functools.reduce(
                least if isinstance(expr, sympy.And) else greatest, map(self._slack, expr.args)
            )
        if not isinstance(expr, sympy.Rel):
            raise NotImplementedError(f"the condition {expr} cannot be checked")
        gap = self.index(expr.rhs) - self.index(expr.lhs)
        slacks = {"<=": gap, "<": gap - 1, ">=": -gap, ">": -gap - 1, "==": least(gap, -gap)}
        return slacks.get(expr.rel_op, greatest(gap, -gap) - 1)


def conditions(program: Any) -> list[Any]:
    """The ranges of a program's dimensions, and the branches that its trace took."""
    found = []
    for size, allowed in program.range_constraints.items():
        found += [size >= allowed.lower] if allowed.lower > _ASSUMED else []
        found += [size <= allowed.upper] if isinstance(allowed.upper, sympy.Integer) else []
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    sizes = (size for value in values.values() for size in getattr(value, "shape", ()))
    traced = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if traced and not traced.guards and program._guards_code:
        # A program loaded from a file has its guards only as code. Running that records them again.
        specs = (spec for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT)
        if check := getattr(program.module(), "_guards_fn", None):
            check(*(values[spec.arg.name] for spec in specs))
    return found + [traced.replace(guard.expr) for guard in traced.guards] if traced else found
