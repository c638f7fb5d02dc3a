import ast
import ctypes
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.errors import InputError
from devtools.emulator import EmulationError, Launch, counting, emulate, has_compiler
from devtools.emulator.device import Device, Span
from tests.helpers import assert_close, normal, relax_module

pytestmark = pytest.mark.skipif(not has_compiler(), reason="g++ is not installed")

PRELUDE = (Path(apollo_tvm.__file__).parent / "targets/cuda/codegen/prelude.cuh").read_text()
SHARED_LIMIT = 4096


def kernel(body, parameters="float* x, float* y", name="k"):
    return f"""{PRELUDE}
    extern "C" __global__ void __launch_bounds__(512) {name}({parameters}) {{
      extern __shared__ __align__(64) unsigned char memory[];
      float* s = (float*)memory;
      int t = threadIdx.x, b = blockIdx.x;
      {body}
    }}"""


def launch(source, *arguments, grid=1, block=64, shared=256, names=("k",)):
    device = Device({"test": source}, SHARED_LIMIT)
    values = [ctypes.c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else a for a in arguments]
    with device.call([Span(a.ctypes.data, a.nbytes) for a in arguments if isinstance(a, np.ndarray)]):
        for name in names:
            device.module[name](*values, grid, block, shared)
    return device.launches


def run(body, **shape):
    x, y = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    launch(kernel(body), x, y, **shape)
    return y


def test_a_barrier_orders_shared_memory():
    assert list(run("s[t] = x[t]; __syncthreads(); y[t] = s[63 - t];")) == list(range(63, -1, -1))


def test_shuffles_sum_each_warp():
    y = run("float v = x[t]; for (int m = 16; m; m /= 2) v += apollo::exchange(v, m); y[t] = v;")
    assert list(y) == [sum(range(32))] * 32 + [sum(range(32, 64))] * 32


@pytest.mark.parametrize("ctype", ["float", "double"])
def test_atomics_add_to_what_an_earlier_launch_cleared(ctype):
    clear = kernel("if (t + b == 0) y[0] = 0;", f"{ctype}* y, int64_t step", "clear")
    add = kernel(f"atomicAdd(y, ({ctype})step);", f"{ctype}* y, int64_t step", "add")
    y = np.ones(1, {"float": np.float32, "double": np.float64}[ctype])
    launches = launch(clear + "\n" + add, y, 2, grid=3, names=("clear", "add"))
    assert y[0] == 2 * 3 * 64
    assert launches == [Launch("clear", 3, 64, 256), Launch("add", 3, 64, 256)]


def test_neighbouring_bytes_do_not_race():
    y = run("s[t] = 0; __syncthreads(); memory[t] = t; __syncthreads(); y[t] = memory[63 - t];")
    assert list(y) == list(range(63, -1, -1))


def test_min_and_max_ignore_nan():
    y = run("y[t] = max(CUDART_NAN_F, x[t]) + min(x[t], CUDART_NAN_F) + max(min(t, 1), -1);")
    assert list(y) == [2 * t + min(t, 1) for t in range(64)]


FILL = "s[t] = x[t]; __syncthreads();"
LOAD_ROWS = "unsigned m[4]; apollo::load_matrices(m, (unsigned short*)"
FAULTS = {
    "read after write": ("s[t] = 1; y[t] = s[t / 2];", "thread 1: reads .* shared .*race, as thread 0 wrote"),
    "write after read": (FILL + "y[t] = s[0]; if (t == 63) s[0] = 1;", "thread 63: .*another thread read"),
    "write after write": ("y[t / 2] = t;", "thread 1: writes 4 bytes at byte 0 of argument y .*race"),
    "narrow after wide": ("s[t] = 1; y[t] = memory[1];", "thread 1: reads 1 bytes at byte 1 .*race"),
    "shuffle as barrier": ("s[t] = 1; apollo::exchange(t, 1); y[t] = s[t ^ 1];", "race"),
    "atomic and read": ("atomicAdd(y, 1.f); x[t] = y[0];", "thread 1: atomically adds .*thread 0 read"),
    "ldmatrix of own row": (
        "if (t < 16) { *(uint4*)(s + 4 * t) = make_uint4(0, 0, 0, 0); }" + LOAD_ROWS + "(s + t % 16 * 4));",
        "thread 0: reads 16 bytes .*race",
    ),
    "ldmatrix of global": (LOAD_ROWS + "x);", "instruction reads outside shared memory"),
    "exit before barrier": ("if (t >= 32) return; __syncthreads();", "thread 32: divergent: it has exited"),
    "two barriers": ("if (t < 32) __syncthreads();\nelse __syncthreads();", "thread 32: divergent"),
    "half a shuffle": ("if (t % 32 < 16) apollo::exchange(t, 1);", "thread 16: divergent.* a shuffle"),
    "read past the end": ("y[t] = x[t + 1];", "thread 63: reads 4 bytes at byte 256 of argument x .*bounds"),
    "write before the start": ("y[t - 1] = 1;", "thread 0: writes 4 bytes at byte -4 of argument y .*bounds"),
    "wild index": ("y[t + (1ll << 50)] = 1;", "thread 0: .*far from every argument"),
    "shared overrun": ("s[t + 1] = 1;", r"thread 63: .*byte 256 of shared memory \(256 bytes\): out of"),
    "misaligned": ("if (!t) apollo::copy<16>(s, x + 2);", "16 bytes at byte 8 of argument x .*misaligned"),
    "uninitialised": ("if (t) s[t] = 1; __syncthreads(); y[t] = s[t];", "thread 0: .*uninitialised"),
    "division by zero": ("y[t] = 7 / (t - 5);", "thread 5: divides an integer by zero"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_its_kernel_block_and_thread(fault):
    body, message = FAULTS[fault]
    with pytest.raises(EmulationError, match=f"^k: block 0, .*{message}"):
        run(body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[t] = 1;", "another block wrote"),
        ("if (b) y[t] = 1; else x[t] = y[t];", "another block read"),
        ("if (b) atomicAdd(y + t, 1.f); else y[t] = 0;", "another block wrote"),
        ("if (!b) s[t] = 1; __syncthreads(); if (b) y[t] = s[t];", "uninitialised"),
    ],
)
def test_nothing_orders_blocks(body, message):
    with pytest.raises(EmulationError, match=f"block 1, thread 0: .*{message}"):
        run("__syncthreads();" + body, grid=2)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"grid": -1}, "-1 blocks"),
        ({"block": 544}, "544 threads"),
        ({"shared": 4097}, "4097 bytes of shared"),
    ],
)
def test_an_invalid_launch_is_refused(shape, message):
    with pytest.raises(EmulationError, match=f"k: invalid launch: {message}"):
        run("", **shape)


def test_an_empty_grid_runs_one_block_as_it_does_under_tvm():
    assert run("y[t] = 1;", grid=0).all()


def test_an_output_must_be_written_in_full():
    with pytest.raises(EmulationError, match="leaves byte 20 of argument y .* unwritten"):
        run("if (t != 5) y[t] = 1;")


def test_a_fault_changes_no_memory_and_spoils_no_later_call():
    memory = np.zeros(65, np.float32)
    with pytest.raises(EmulationError, match="out of bounds"):
        launch(kernel("__syncthreads(); y[t + 1] = 1;", "float* y"), memory[:64])
    assert not memory.any()
    assert list(run("y[t] = x[t];")) == list(range(64))


def test_float16_conversions_match_numpy():
    halves = np.arange(1 << 16, dtype=np.uint16)
    wide = np.zeros(halves.size, np.float32)
    widen = kernel("y[b * 64 + t] = apollo::from_float16(x[b * 64 + t]);", "unsigned short* x, float* y")
    launch(widen, halves, wide, grid=halves.size // 64)
    np.testing.assert_array_equal(wide, halves.view(np.float16).astype(np.float32))

    exact = np.unique(wide[np.isfinite(wide)])
    ties = (exact[1:] + exact[:-1]) / 2
    extremes = np.float32([65519.99, 65520, -1e9, np.inf, np.nan, 1e-30])
    floats = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), extremes])
    floats = np.resize(floats, floats.size // 64 * 64 + 64)
    narrow = np.zeros(floats.size, np.float16)
    rounding = kernel("y[b * 64 + t] = apollo::to_float16(x[b * 64 + t]);", "float* x, unsigned short* y")
    launch(rounding, floats, narrow, grid=floats.size // 64)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(narrow, floats.astype(np.float16))


def tvm_fragments(matrix):
    """A 16x16 matrix as TVM lays it out in 32 lanes. Importing its module would take minutes."""
    module = ast.parse((Path(tvm.__file__).parent / "s_tir/tensor_intrin/cuda.py").read_text())
    name, scope = "ldmatrix_32x8_to_shared_16x16_layout", {}
    exec(ast.unparse(next(node for node in module.body if getattr(node, "name", None) == name)), scope)
    return np.ascontiguousarray(matrix[scope[name](*np.indices((32, 8)))])


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_has_tvms_layout(transposed):
    matrix = np.arange(256, dtype=np.uint16).reshape(16, 16)
    function, row = (
        ("load_transposed_matrices", "(t % 8 + t / 16 * 8) * 16 + t / 8 % 2 * 8")
        if transposed
        else ("load_matrices", "t % 16 * 16 + t / 16 * 8")
    )
    body = f"""apollo::copy<16>(s + 4 * t, x + 8 * t);
        __syncthreads();
        alignas(16) unsigned m[4];
        apollo::{function}(m, (unsigned short*)s + {row});
        apollo::copy<16>(y + 8 * t, m);"""
    fragments = np.zeros((32, 8), np.uint16)
    launch(kernel(body, "unsigned short* x, unsigned short* y"), matrix, fragments, block=32, shared=512)
    np.testing.assert_array_equal(fragments, tvm_fragments(matrix.T if transposed else matrix))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_mma_has_tvms_layout(dtype):
    a, b, c = normal(16, 16, dtype=dtype), normal(16, 16, seed=1, dtype=dtype), normal(16, 16, seed=2)
    body = f"""for (int part = 0; part < 2; ++part) {{
        unsigned left[4], right[2] = {{w[4 * t + part], w[4 * t + part + 2]}};
        for (int n = 0; n < 4; ++n) left[n] = a[4 * t + n];
        float sums[4];
        for (int n = 0; n < 4; ++n) sums[n] = c[8 * t + 4 * part + n];
        apollo::multiply_{np.dtype(dtype).name}(sums, left, right);
        for (int n = 0; n < 4; ++n) c[8 * t + 4 * part + n] = sums[n];
    }}"""
    sums = tvm_fragments(c)
    source = kernel(body, "unsigned* a, unsigned* w, float* c")
    launch(source, tvm_fragments(a), tvm_fragments(b.T), sums, block=32)
    assert_close(sums, tvm_fragments(c + a.astype(float) @ b.astype(float)), 1e-6)


def test_a_model_with_open_sizes_runs_and_lists_its_last_launches():
    model = emulate(relax_module(lambda _, x: R.sum(R.exp(x), 1), (tirx.Var("rows", "int64"), 50)))
    for rows in (3, 700):
        x = normal(rows, 50)
        assert_close(model(x), np.exp(x.astype(float)).sum(1))
        assert len(model.launches) == len(model.plan.kernels)
    assert all(each.name in "".join(model.sources.values()) for each in model.launches)


def test_fallbacks_run_on_the_cpu():
    x = normal(5, 40)
    model = emulate(relax_module(lambda _, x: R.exp(R.sort(x)), x))
    assert model.plan.fallbacks
    assert_close(model(x), np.exp(np.sort(x)))


def test_an_edit_reaches_the_kernel_and_its_fault_the_caller():
    x = normal(3000)
    model = emulate(relax_module(lambda _, x: R.exp(x), x), edit=lambda s: s.replace("threadIdx.x", "0"))
    with pytest.raises(EmulationError, match="race"):
        model(x)


def test_a_trap_is_a_bad_gather_index():
    x, indices = normal(4), np.int64([1])
    model = emulate(
        relax_module(lambda _, x, indices: R.take(x, indices), x, indices),
        edit=lambda source: source.replace("threadIdx.x", "(__trap(), 0)"),
    )
    with pytest.raises(InputError, match="a gather index lies outside its axis"):
        model(x, indices)


def test_only_cuda_is_emulated():
    with pytest.raises(ValueError, match="runs CUDA, not llvm"):
        emulate(relax_module(lambda _, x: R.exp(x), (4,)), target="cpu")


@pytest.mark.parametrize(("stride", "conflicts", "uncoalesced"), [(1, 0, 0), (2, 1, 128)])
def test_strided_accesses_are_counted(stride, conflicts, uncoalesced):
    with counting() as traffic:
        run(f"s[t * {stride}] = x[t * {stride}];", block=32)
    assert (traffic.bank_conflicts, traffic.uncoalesced_bytes) == (conflicts, uncoalesced)
