"""The geometry of pooling: which positions of an image each window holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, te, tirx

from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of, size_expr
from relay_passes.expr.index import Index, least

MANY_TAPS = 16  # along one axis; a shorter window keeps its fixed length, so that it can be unrolled


@dataclass(frozen=True)
class Windows:
    """Along one axis. Window `n` of `count` holds the positions `n * stride - before + tap * dilation`."""

    taps: int
    stride: int
    dilation: int
    before: Index
    after: Index
    count: Index

    @property
    def overlap(self) -> int:
        """How many of them can hold one position."""
        return -(-((self.taps - 1) * self.dilation + 1) // self.stride)

    def taps_within(self, length: Index) -> Any:
        """How many of the first taps can lie in an image of this length. A vast window visits no others."""
        reach = (length + self.before).ceildiv(self.dilation)
        is_clamped = reach.value is not None or self.may_be_vast(length)
        return size_expr(least(self.taps, reach)) if is_clamped else self.taps

    def may_be_vast(self, length: Index) -> bool:
        """Whether many of a window's taps may lie past the end of an image of this length."""
        end = (self.count - 1) * self.stride + (self.taps - 1) * self.dilation - self.before
        return self.taps > MANY_TAPS and not (length + MANY_TAPS - end).never_negative


def tap_axes(counts: Sequence[Any]) -> list[Any]:
    return [te.reduce_axis((0, tirx.const(0, "int64") + count), f"k{n}") for n, count in enumerate(counts)]


def is_inside(at: Sequence[Any], lengths: Sequence[Any]) -> Any:
    return tirx.all(*(tirx.all(i >= 0, i < length) for i, length in zip(at, lengths, strict=True)))


def flat_position(at: Sequence[Any], lengths: Sequence[Any]) -> Any:
    offset = at[0]
    for position, length in zip(at[1:], lengths[1:], strict=True):
        offset = offset * length + position
    return offset


def over_windows(
    builder: relax.BlockBuilder,
    x: relax.Expr,
    windows: Sequence[Windows],
    fold: Callable[..., Any],
    *others: relax.Expr,
) -> relax.Expr:
    """Pool the last axes. `fold(inside, position, taps, result's position, *tensors)` gives an element."""
    rank = len(windows)

    def pool(shape: Any, starts: Any, data: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
        taps = tap_axes(
            [w.taps_within(length) for w, length in zip(windows, shape_of(x)[-rank:], strict=True)]
        )

        def element(*i: Any) -> Any:
            at = [i[a - rank] * w.stride - starts[a] + taps[a] * w.dilation for a, w in enumerate(windows)]
            return fold(is_inside(at, data.shape[-rank:]), (*i[:-rank], *at), taps, i, data, *tensors)

        return te.compute(shape, element, "pool")

    shape, starts = [*shape_of(x)[:-rank], *(w.count for w in windows)], [w.before for w in windows]
    return builder.emit_te(pool, shape_expr(shape), shape_expr(starts), x, *others)
