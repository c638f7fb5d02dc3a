"""Running sums and products. A thread takes a short line or one of many columns, and a block any other."""

from __future__ import annotations

from apollo_tvm.codegen.threads import SHARED
from apollo_tvm.mdh.form import Store, store
from apollo_tvm.mdh.lines import Lines
from apollo_tvm.targets.cuda.codegen.writer import WARP, CudaWriter, Exchange
from apollo_tvm.targets.cuda.schedule.parameters import MOST_THREADS, USUAL_THREADS
from apollo_tvm.targets.cuda.schedule.spread import power_above
from relay_passes.expr.index import ONE, ZERO, Index, as_index
from relay_passes.expr.scalar import (
    Buffer,
    Scalar,
    apply,
    cast,
    constant,
    load,
    not_negative,
    select,
    value_type,
)
from relay_passes.nodes import PRODUCT

EACH = 4  # neighbouring elements of one thread
SHORT_LINE, MANY_COLUMNS = 32, 4096


def write_scan(writer: CudaWriter, lines: Lines) -> None:
    scan, count = _Scan(writer, lines), lines.outer * lines.inner
    if lines.length.interval[1] <= SHORT_LINE or (lines.inner is not ONE and count.hint >= MANY_COLUMNS):
        with (
            writer.launch(count.ceildiv(USUAL_THREADS), USUAL_THREADS) as (block, thread),
            writer.when(not_negative(count - 1 - (line := block * USUAL_THREADS + thread))),
        ):
            scan.by_one_thread(writer.let("line", line, count))
        return
    wanted = power_above(-(-(lines.length.value or EACH * USUAL_THREADS) // EACH))
    threads = min(max(wanted, WARP), MOST_THREADS)
    with writer.launch(count, threads) as (line, thread):
        scan.by_a_block(line, thread, threads)


class _Scan:
    def __init__(self, writer: CudaWriter, lines: Lines) -> None:
        self._writer, self._lines, (self._result,) = writer, lines, lines.results
        self._op = "mul" if lines.op == PRODUCT else "add"
        self._identity = constant(lines.op == PRODUCT, value_type(self._result.dtype))

    def by_one_thread(self, line: Index) -> None:
        total = self._kept("total")
        with self._writer.loop(self._lines.length) as position:
            value = apply(self._op, load(total, ZERO), self._element(line, position))
            self._writer.assign(
                [store(total, ZERO, value), store(self._result, self._at(line, position), value)]
            )

    def by_a_block(self, line: Index, thread: Index, threads: int) -> None:
        """for chunk:  each thread scans its own elements, then lanes their totals, and then warps theirs."""
        writer, op, length = self._writer, self._op, self._lines.length
        carry, before, total = map(self._kept, ("carry", "before", "total"))
        own = writer.scratch("own", total.dtype, EACH)
        of_warps = writer.scratch("warps", total.dtype, threads // WARP, SHARED)
        with writer.loop(length.ceildiv(threads * EACH)) as chunk:
            positions = [(chunk * threads + thread) * EACH + n for n in range(EACH)]
            running = [self._element(line, positions[0])]
            for position in positions[1:]:
                running.append(apply(op, running[-1], self._element(line, position)))
            writer.assign([store(own, as_index(n), value) for n, value in enumerate(running)])
            writer.assign(
                [store(before, ZERO, self._identity), store(total, ZERO, load(own, as_index(EACH - 1)))]
            )
            for mask in (1 << n for n in range(WARP.bit_length() - 1)):
                other = Exchange(load(total, ZERO), mask)
                self._take(other, not_negative(thread // mask % 2 - 1), before, total)
            writer.barrier()
            writer.assign(
                [Store(of_warps, thread // WARP, load(total, ZERO), not_negative(-(thread % WARP)))]
            )
            writer.barrier()
            writer.assign([store(before, ZERO, apply(op, load(carry, ZERO), load(before, ZERO)))])
            with writer.loop(threads // WARP) as warp:
                self._take(load(of_warps, warp), not_negative(thread // WARP - 1 - warp), before, carry)
            finished = (apply(op, load(before, ZERO), load(own, as_index(n))) for n in range(EACH))
            writer.assign(
                [
                    Store(self._result, self._at(line, at), value, not_negative(length - 1 - at))
                    for at, value in zip(positions, finished, strict=True)
                ]
            )

    def _take(self, other: Scalar, is_earlier: Scalar, before: Buffer, total: Buffer) -> None:
        """Another group's total joins `total`, and also `before` if its elements come before ours."""
        old, whole = load(before, ZERO), apply(self._op, load(total, ZERO), other)
        self._writer.assign(
            [
                store(before, ZERO, select(is_earlier, apply(self._op, other, old), old)),
                store(total, ZERO, whole),
            ]
        )

    def _kept(self, name: str) -> Buffer:
        buffer = self._writer.scratch(name, self._identity.dtype, 1)
        self._writer.assign([store(buffer, ZERO, self._identity)])
        return buffer

    def _at(self, line: Index, position: Index) -> Index:
        inner = self._lines.inner
        return (line // inner * self._lines.length + position) * inner + line % inner

    def _element(self, line: Index, position: Index) -> Scalar:
        inside = not_negative(self._lines.length - 1 - position)
        value = cast(load(self._lines.source, self._at(line, position), inside), self._result.dtype)
        return select(inside, cast(value, self._identity.dtype), self._identity)
