"""The two TIR passes, on functions written by hand: what they merge and what they refuse."""

import numpy as np
import tvm
from tvm import tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.targets import target_of
from apollo_tvm.tir_passes.stitch_memory import StitchMemory
from apollo_tvm.tir_passes.stitch_parallel import StitchParallel
from apollo_tvm.tir_passes.tile_loops import refusal_of
from tests.helpers import normal

TILES, WIDTH = 6, 1024
X, Y, Z = (declare(name, "float32", [TILES * WIDTH]) for name in "xyz")
A, B, C = (declare(name, "float32", [TILES, WIDTH]) for name in "abc")


def tile_loop(buffer, value, tiles=TILES):
    t, i = tirx.Var("t", "int32"), tirx.Var("i", "int32")
    body = tirx.BufferStore(buffer, value(t, i), [t, i] if len(buffer.shape) == 2 else [t * WIDTH + i])
    return tirx.For(t, 0, tiles, tirx.ForKind.PARALLEL, tirx.For(i, 0, WIDTH, tirx.ForKind.SERIAL, body))


def apply(transform, intermediates, *loops):
    function = tirx.PrimFunc([X, Y, Z], tirx.SeqStmt([*map(tirx.AllocBuffer, intermediates), *loops]))
    return transform(tvm.IRModule({"f": function}))["f"]


def run(function):
    x = normal(TILES * WIDTH)
    y, z = np.zeros_like(x), np.zeros_like(x)
    target_of("cpu").build_kernel(function.with_attr("global_symbol", "f"))["f"](x, y, z)
    return x, y, z


def doubled(t, i):
    return X[t * WIDTH + i] * 2.0


def test_tile_loops_merge_and_dead_buffers_are_reused():
    chain = [
        tile_loop(A, doubled),
        tile_loop(B, lambda t, i: A[t, WIDTH - 1 - i]),
        tile_loop(C, lambda t, i: B[t, i] + 1.0),
    ]
    room_for_two = StitchMemory(2 * WIDTH * 4)
    function = apply(room_for_two, [A, B, C], *chain, tile_loop(Y, lambda t, i: C[t, i]))
    assert refusal_of(function) is None
    assert function.script().count("T.parallel") == 1
    x, y, _ = run(function)
    np.testing.assert_array_equal(y, (x.reshape(TILES, WIDTH)[:, ::-1] * 2 + 1).ravel())


def test_a_tile_that_reads_its_neighbours_is_refused():
    reader = tile_loop(Y, lambda t, i: A[t, i] + A[tirx.max(t - 1, 0), i])
    function = apply(StitchMemory(1 << 20), [A], tile_loop(A, doubled), reader)
    assert str(refusal_of(function)) == "neighbour: a tile reads a part of a that may be another tile's"
    assert function.script().count("T.parallel") == 2


def test_a_dependence_through_a_parameter_is_refused():
    function = apply(StitchMemory(1 << 20), [], tile_loop(Y, doubled), tile_loop(Z, lambda t, i: Y[i]))
    assert refusal_of(function).code == "neighbour"


def test_a_footprint_too_large_is_refused():
    function = apply(StitchMemory(2048), [A], tile_loop(A, doubled), tile_loop(Y, lambda t, i: A[t, i]))
    assert str(refusal_of(function)) == "footprint: a tile needs 4 KiB; fast memory holds 2 KiB"


def test_loops_with_different_tiles_are_refused():
    function = apply(StitchMemory(1 << 20), [], tile_loop(Y, doubled), tile_loop(Z, doubled, tiles=3))
    assert refusal_of(function).code == "no-common-tile"


def test_independent_loops_share_one_launch():
    function = apply(
        StitchParallel(), [], tile_loop(Y, doubled, tiles=2), tile_loop(Z, lambda t, i: doubled(t, i) + 1.0)
    )
    assert function.script().count("T.parallel") == 1
    x, y, z = run(function)
    np.testing.assert_array_equal(y, np.where(np.arange(x.size) < 2 * WIDTH, x * 2, 0))
    np.testing.assert_array_equal(z, x * 2 + 1)


def test_a_dependent_pair_is_not_packed():
    function = apply(StitchParallel(), [], tile_loop(Y, doubled), tile_loop(Z, lambda t, i: Y[t * WIDTH + i]))
    assert str(refusal_of(function)) == "dependent: one branch writes y, which another uses"
