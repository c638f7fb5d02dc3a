"""Scatter-add. Each element has one thread, which adds to it in the order of the indices."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from apollo_tvm.codegen.threads import SHARED
from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.form import AtomicAdd, Store, store
from apollo_tvm.mdh.scatter import Scatter, stored_index
from apollo_tvm.targets.cuda.codegen.writer import WARP, CudaWriter, Exchange
from apollo_tvm.targets.cuda.hardware import Gpu
from relay_passes.expr.index import ONE, ZERO, Index, as_index, greatest, least
from relay_passes.expr.scalar import (
    FALSE,
    Buffer,
    Scalar,
    apply,
    cast,
    combine,
    constant,
    coordinate,
    guarded,
    index_value,
    load,
    not_negative,
    select,
)

THREADS = 128
PER_THREAD = 8  # indices that a thread sifts between barriers
CHUNK = THREADS * PER_THREAD
IN_FLIGHT = 8  # updates that a thread loads before it adds the first, to overlap their latencies
BLOCKS_PER_MULTIPROCESSOR = 4  # every block reads all the indices, so more would only add traffic
UPDATES_PER_OWNER = 16  # fewer are not worth a block


@dataclass(frozen=True)
class CudaScatter:
    """A block owns a strip of the columns of every `owners`-th row.

    Where rows are shorter than a block, its threads form teams that share out its rows.
    """

    scatter: Scatter
    gpu: Gpu

    @property
    def atomic(self) -> bool:
        """A launch that adds atomically first clears its result, which an update in place must keep."""
        return self.gpu.atomics and self.scatter.result.dtype == "float32" and self.scatter.start is not None

    @property
    def strips(self) -> Index:
        return greatest(self.scatter.columns.ceildiv(self._team), 1)

    @property
    def owners(self) -> int:
        """A power of two, so that finding a row's owner takes no division."""
        s, blocks = self.scatter, self.gpu.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
        most = min(blocks / self.strips.hint, s.rows.interval[1], s.count.interval[1] / UPDATES_PER_OWNER)
        return 1 << max(int(most), 1).bit_length() - 1

    @property
    def bytes_per_second(self) -> float:
        return self.gpu.memory_bytes_per_second

    @property
    def _team(self) -> int:
        return 1 << (int(min(self.scatter.columns.interval[1], THREADS)) - 1).bit_length()

    def write(self, writer: Writer) -> None:
        """block, thread:  result[…] = start
        block:  for chunk of the indices:  list in shared memory the updates whose row is the block's
                thread:  for those whose row is its team's:  result[row, column] += updates[n, column]
        """
        assert isinstance(writer, CudaWriter)
        s = self.scatter
        adds_atomically = self.atomic and ZERO not in (s.updates.size, s.result.size)
        if s.start is not None and not (adds_atomically and s.start is constant(0, s.result.dtype)):
            self._initialise(writer)
        if adds_atomically:
            self._add_atomically(writer)
        elif s.count is not ZERO:
            self._add_in_order(writer)

    def _initialise(self, writer: CudaWriter) -> None:
        result, width = self.scatter.result, 4
        width = width if result.size % width is ZERO else 1
        with writer.launch(greatest(result.size.ceildiv(THREADS * width), 1), THREADS) as (block, thread):
            first = (block * THREADS + thread) * width
            with writer.when(not_negative(result.size - 1 - first)):
                offsets = [first + n for n in range(width)]
                writer.assign([store(result, at, self.scatter.initial(at)) for at in offsets])

    def _add_atomically(self, writer: CudaWriter) -> None:
        s = self.scatter
        with writer.launch(s.updates.size.ceildiv(THREADS), THREADS) as (block, thread):
            at = block * THREADS + thread
            with writer.when(not_negative(s.updates.size - 1 - at)):
                to = s.row(at // s.columns) * s.columns + at % s.columns
                writer.value(to)  # checks the index even if there is no row to add to
                writer.assign([AtomicAdd(s.result, to, load(s.updates, at), s.has_rows)])

    def _add_in_order(self, writer: CudaWriter) -> None:
        s = self.scatter
        with writer.launch(self.strips * self.owners, THREADS) as (block, thread):
            updates, rows = (writer.scratch(name, "int64", CHUNK, SHARED) for name in ("updates", "rows"))
            # A frequent row's total stays in a register for as long as no other row comes between.
            held, total = writer.scratch("held", "int64", 1), writer.scratch("total", s.result.dtype, 1)
            writer.assign(
                [store(held, ZERO, constant(-1, "int64")), store(total, ZERO, constant(0, total.dtype))]
            )
            column = block // self.owners * self._team + thread % self._team
            with writer.loop(s.count.ceildiv(CHUNK), "chunk", kind=tirx.ForKind.SERIAL) as chunk:
                found = self._sift(writer, chunk * CHUNK, block % self.owners, thread, updates, rows)
                with writer.loop(found.ceildiv(IN_FLIGHT), "batch", kind=tirx.ForKind.SERIAL) as batch:
                    entries = [batch * IN_FLIGHT + n for n in range(IN_FLIGHT)]
                    fetched = [self._fetch(writer, e, found, thread, column, updates, rows) for e in entries]
                    for row, value, mine in fetched:
                        self._accumulate(writer, row, column, value, mine, held, total)
            self._put_back(writer, column, held, total)

    def _sift(
        self, writer: CudaWriter, start: Index, owner: Index, thread: Index, updates: Buffer, rows: Buffer
    ) -> Index:
        """List the owner's updates in order, with their rows, and count them."""
        s, candidates = self.scatter, []
        for n in (start + thread * PER_THREAD + n for n in range(PER_THREAD)):
            inside = not_negative(s.count - 1 - n)
            row = s.row(n, inside)
            writer.value(row)  # checks the index even if there is no row to add to
            candidates.append((n, row, inside & s.has_rows & _equal(row % self.owners, owner)))
        hits = [cast(owned, "int32") for _, _, owned in candidates]
        before, found = _prefix_sum(writer, combine("add", hits), thread)
        stores = []
        for (n, row, owned), hit in zip(candidates, hits, strict=True):
            slot = coordinate(before, as_index(CHUNK), FALSE)
            stores += [
                Store(updates, slot, index_value(n), owned),
                Store(rows, slot, index_value(row), owned),
            ]
            before += hit
        limit = as_index(CHUNK + 1)
        count = writer.let("found", coordinate(found, limit, FALSE), limit)
        writer.assign(stores)
        writer.barrier()
        return count

    def _fetch(
        self,
        writer: CudaWriter,
        entry: Index,
        found: Index,
        thread: Index,
        column: Index,
        updates: Buffer,
        rows: Buffer,
    ) -> tuple[Index, Scalar, Scalar]:
        """A listed update's row, its value in this thread's column, and whether it is this thread's."""
        s, listed = self.scatter, least(entry, found - 1)
        row = writer.let("row", stored_index(rows, listed, s.rows), s.rows)
        update = writer.let("update", stored_index(updates, listed, s.count), s.count)
        team = _equal(row // self.owners % (THREADS // self._team), thread // self._team)
        mine = not_negative(found - 1 - entry) & not_negative(s.columns - 1 - column) & team
        value = guarded(load(s.updates, update * s.columns + column), mine)
        writer.value(value)
        return row, value, mine

    def _accumulate(
        self,
        writer: CudaWriter,
        row: Index,
        column: Index,
        value: Scalar,
        mine: Scalar,
        held: Buffer,
        total: Buffer,
    ) -> None:
        s = self.scatter
        with writer.when(mine):
            with writer.when(~apply("eq", load(held, ZERO), index_value(row))):
                self._put_back(writer, column, held, total)
                so_far = load(s.result, row * s.columns + column)
                writer.assign([store(held, ZERO, index_value(row)), store(total, ZERO, so_far)])
            writer.assign([store(total, ZERO, load(total, ZERO) + value)])

    def _put_back(self, writer: CudaWriter, column: Index, held: Buffer, total: Buffer) -> None:
        s = self.scatter
        to = stored_index(held, ZERO, s.rows) * s.columns + column
        writer.assign([Store(s.result, to, load(total, ZERO), load(held, ZERO) >= 0)])


def _equal(a: Index, b: Index) -> Scalar:
    return apply("eq", index_value(a), index_value(b))


def _prefix_sum(writer: CudaWriter, count: Scalar, thread: Index) -> tuple[Scalar, Scalar]:
    """The sum of `count` over the threads before this one, and over the whole block."""
    sums, zero = writer.scratch("sums", "int32", 2), constant(0, "int32")
    before, whole = load(sums, ZERO), load(sums, ONE)
    writer.assign([store(sums, ZERO, zero), store(sums, ONE, count)])
    for bit in range(WARP.bit_length() - 1):
        other, is_upper = Exchange(whole, 1 << bit), not_negative(thread // (1 << bit) % 2 - 1)
        writer.assign(
            [store(sums, ZERO, before + select(is_upper, other, zero)), store(sums, ONE, whole + other)]
        )
    shared = writer.scratch("warps", "int32", THREADS // WARP, SHARED)
    writer.assign([Store(shared, thread // WARP, whole, not_negative(-(thread % WARP)))])
    writer.barrier()
    warps = [load(shared, as_index(n)) for n in range(THREADS // WARP)]
    earlier = [select(not_negative(thread // WARP - 1 - n), each, zero) for n, each in enumerate(warps)]
    return combine("add", [before, *earlier]), combine("add", warps)
