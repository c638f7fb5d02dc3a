"""The pass in a user's own script: its target, their own functions, and calls with effects."""

import ctypes
from unittest import mock

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, te, tirx
from tvm.relax import op as R
from tvm.relax import transform
from tvm.relax.frontend import nn
from tvm.script import tirx as T
from tvm.target import Target

import apollo_tvm
from apollo_tvm.targets.cpu.target import CpuTarget
from tests.helpers import assert_close, normal, relax_module, run_stock, through_pipeline


def log_softmax():
    return relax_module(lambda _, x: R.nn.log_softmax(x), (64, 1000))


def code_of(module):
    own = (
        module.inspect_source("asm" if module.kind == "llvm" else "")
        if module.kind in ("llvm", "cuda")
        else ""
    )
    return own + "".join(map(code_of, module.imports))


@pytest.mark.parametrize("named", [None, "cpu"])
def test_the_cpu_is_the_builds(named):
    for cpu, has_avx in (("x86-64-v2", False), ("haswell", True)):
        target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu})
        built = tvm.compile(log_softmax(), target, relax_pipeline=apollo_tvm.pipeline(named))
        assert ("ymm" in code_of(built.mod)) == has_avx


def test_a_cuda_build_gets_cuda_kernels_unless_the_pipeline_says_otherwise():
    cuda = Target({"kind": "cuda", "arch": "sm_80"})
    assert "__global__" in code_of(tvm.compile(log_softmax(), cuda, relax_pipeline=apollo_tvm.pipeline()).mod)
    with pytest.raises(ValueError, match="made for llvm, but the build is for .*cuda"):
        tvm.compile(log_softmax(), cuda, relax_pipeline=apollo_tvm.pipeline("cpu"))


def test_functions_that_tvm_has_fused_are_opened_with_their_sizes():
    module = relax_module(
        lambda _, x, w: R.matmul(R.tanh(R.matmul(x, w)), w), (tirx.Var("n", "int64"), 32), (32, 32)
    )
    module = tvm.transform.Sequential(
        [transform.LegalizeOps(), transform.AnnotateTIROpPattern(), transform.FuseOps()]
    )(module)
    x, w = normal(5, 32), normal(32, 32)
    assert_close(
        through_pipeline(module)["main"](*map(tvm.runtime.tensor, (x, w))).numpy(), np.tanh(x @ w) @ w
    )
    assert not apollo_tvm.Plan.of(apollo_tvm.pipeline()(module)).fallbacks


@T.prim_func(private=True, s_tir=True)
def increment(x: T.Buffer((3,), "float32")):
    for j in range(3):
        with T.sblock("increment"):
            v = T.axis.opaque(3, j)
            x[v] = x[v] + T.float32(1)


def bumped(builder, x):
    x = builder.emit(x)
    return builder.emit(R.call_tir_inplace(builder.add_func(increment, "increment"), (x,), 0, x.ty))


def read_around_an_update(builder, x):
    y = builder.emit(x + x)
    before = builder.emit(R.negative(y))
    return R.negative(bumped(builder, y)) * before


def scaled_after_an_update(builder, x):
    y = builder.emit(x + x)
    product = builder.emit(R.matmul(y, relax.const(normal(3, 3))))
    return bumped(builder, y) + product * relax.const(normal(3))


def convolved_after_an_update(builder, x):
    def convolved(image):
        return builder.emit(R.nn.conv1d(image, relax.const(normal(2, 2, 1))))

    y = convolved(R.broadcast_to(x, (1, 2, 3)))
    builder.emit(R.call_inplace_packed("tests.clear", y, inplace_indices=0, ty_args=y.ty))
    return convolved(y)


@tvm.register_global_func("tests.clear")
def clear(tensor):
    return tensor.copyfrom(np.zeros(tensor.shape, np.float32))


UPDATES = {
    "a_view": (lambda b, x: bumped(b, R.memory.view(R.zeros((1, 3), "float32"), (3,))), lambda x: np.ones(3)),
    "a_folded_scale": (scaled_after_an_update, lambda x: 2 * x + 1 + 2 * x @ normal(3, 3) * normal(3)),
    "another_layout": (convolved_after_an_update, lambda x: np.zeros((1, 2, 3))),
    "a_constant": (lambda b, x: bumped(b, R.zeros((3,), "float32")), lambda x: np.ones(3)),
    "equal_operands": (lambda b, x: bumped(b, x + x) + bumped(b, x + x), lambda x: 4 * x + 2),
    "a_copy_of_the_input": (lambda b, x: bumped(b, R.astype(x, "float32")), lambda x: x + 1),
    "an_earlier_read": (read_around_an_update, lambda x: (2 * x + 1) * 2 * x),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_in_place_changes_only_its_own_tensor(name):
    graph, expected = UPDATES[name]
    main, x = through_pipeline(relax_module(graph, (3,)))["main"], tvm.runtime.tensor(normal(3))
    for _ in range(2):
        assert_close(main(x).numpy(), expected(normal(3)))


def test_an_update_whose_result_is_unused_still_happens():
    module = relax_module(lambda b, x, y: (bumped(b, x), R.exp(y))[1], (3,), (3,))
    x = tvm.runtime.tensor(normal(3))
    through_pipeline(module)["main"](x, tvm.runtime.tensor(normal(3)))
    assert_close(x.numpy(), normal(3) + 1)


def test_equal_calls_of_another_librarys_kernel_are_both_made():
    draws = iter(range(2))
    tvm.register_global_func("tests.draw", lambda out: out.copyfrom(np.full(3, next(draws), np.float32)))

    def draw(x):
        return te.extern((3,), [x], lambda _, out: tirx.call_packed("tests.draw", out[0]), dtype="float32")

    model = apollo_tvm.compile(relax_module(lambda b, x: b.emit_te(draw, x) - b.emit_te(draw, x), (3,)))
    assert_close(model(normal(3)), -np.ones(3))


def test_an_error_in_a_users_function_is_not_blamed_on_the_inputs():
    tvm.register_global_func("tests.fail", lambda _: [][0])
    model = apollo_tvm.compile(
        relax_module(lambda _, x: R.call_pure_packed("tests.fail", x, ty_args=x.ty), (3,))
    )
    with pytest.raises(IndexError, match="list index"):
        model(normal(3))


def test_equal_caches_are_two_objects():
    class Decoder(nn.Module):
        def __init__(self):
            self.keys, self.values = nn.KVCache(8, [4]), nn.KVCache(8, [4])

        def step(self, x: nn.Tensor, length: tirx.Var):
            self.keys.append(x)
            self.values.append(x + x)
            return self.keys.view(length) + self.values.view(length)

    vm = through_pipeline(
        Decoder().export_tvm({"step": {"x": nn.spec.Tensor([1, 4], "float32"), "length": int}})[0]
    )
    caches, rows = vm["_initialize_effect"](), normal(3, 4)
    for length in (1, 2, 3):
        result, caches = vm["step"](
            tvm.runtime.tensor(rows[length - 1 : length]), tvm_ffi.Shape([length]), *caches
        )
        assert_close(result.numpy(), 3 * rows[:length])


@pytest.mark.parametrize("entry", [apollo_tvm.compile, through_pipeline])
@pytest.mark.parametrize(
    "place", ["apollo_tvm.compiler.planner.stages_of", "relay_passes.simplify._does_nothing"]
)
def test_ctrl_c_inside_a_pass_stays_a_keyboard_interrupt(entry, place):
    with mock.patch(place, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        entry(log_softmax())


def test_an_updated_parameter_is_returned_itself():
    main, x = through_pipeline(relax_module(bumped, (3,)))["main"], tvm.runtime.tensor(normal(3))
    main(main(main(x)))
    assert_close(x.numpy(), normal(3) + 3)


def test_a_model_updates_an_input_unless_that_is_read_only():
    model, whole = apollo_tvm.compile(relax_module(bumped, (3,))), np.zeros(6, np.float32)
    for part in (whole[:3], whole[::2]):
        assert not np.shares_memory(model(part), whole)
    assert whole.tolist() == [2, 1, 2, 0, 1, 0]
    with pytest.raises(apollo_tvm.InputError, match="'x0' is read-only"):
        model(np.frombuffer(constant := bytes(12), np.float32))
    assert not any(constant)


@pytest.mark.parametrize("result", [relax.TupleType([]), relax.TensorType((3,), "float32")])
def test_a_callback_is_called_though_its_result_is_unused(result):
    x = relax.Var("x", relax.TensorType((3,), "float32"))
    report, builder, seen = relax.Var("report", relax.FuncType([x.ty], result)), relax.BlockBuilder(), []
    with builder.function("main", [x, report]):
        for _ in range(2):
            builder.emit(relax.Call(report, [builder.emit(R.exp(x))]))
        builder.emit_func_output(R.negative(x))
    through_pipeline(builder.get())["main"](
        tvm.runtime.tensor(normal(3)), lambda y: seen.append(y.numpy()) or y
    )
    assert_close(np.stack(seen), np.exp([normal(3)] * 2))


def test_a_view_is_read_from_its_offset_and_a_strided_tensor_is_refused():
    module = relax_module(lambda _, x: R.negative(R.memory.view(x, (2, 4), relative_byte_offset=64)), (8, 4))
    main, x = through_pipeline(module)["main"], normal(8, 4)
    assert_close(main(tvm.runtime.tensor(x)).numpy(), -x[4:6])
    main = through_pipeline(relax_module(lambda _, x: R.negative(x), (4, 8)))["main"]
    with pytest.raises(apollo_tvm.InputError, match="strided"):
        main(tvm_ffi.from_dlpack(x.T))


def _suppressed(_, boxes, scores):
    limits = relax.const(3, "int64"), relax.const(0.5), relax.const(0.1)
    return R.vision.all_class_non_max_suppression(boxes, scores, *limits)[0]


CORNERS = np.arange(12, dtype="float32")[None, :, None] * 2 + np.float32([0, 0, 1, 1])


@pytest.mark.parametrize(
    ("graph", "arrays"),
    [
        (lambda _, x, part: R.slice_scatter(x, part, 1, 9, 2, 1), [normal(3, 12), normal(3, 4)]),
        (lambda _, x, lengths: R.reverse_sequence(x, lengths), [normal(3, 12), np.array([2, 5, 12])]),
        (_suppressed, [CORNERS, np.linspace(0.3, 0.9, 12, dtype="float32")[None, None]]),
    ],
)
def test_an_operator_gives_what_stock_tvm_does(graph, arrays):
    module = relax_module(graph, *arrays)
    ours = through_pipeline(module)["main"](*map(tvm.runtime.tensor, arrays)).numpy()
    np.testing.assert_array_equal(ours, run_stock(module, *arrays))


def test_a_shape_of_unknown_rank_becomes_a_tensor():
    shape, builder = relax.Var("shape", relax.ShapeType()), relax.BlockBuilder()
    with builder.function("main", [shape]):
        builder.emit_func_output(R.shape_to_tensor(shape))
    assert through_pipeline(builder.get())["main"](tvm_ffi.Shape([4, 7])).numpy().tolist() == [4, 7]


def with_a_fallback():
    return relax_module(lambda _, x: R.sort(R.negative(x), 1), (tvm.tirx.Var("n", "int64"), 5))


def test_it_has_a_name_and_works_in_compiled_mode():
    built, x = (
        relax.build(with_a_fallback(), "llvm", relax_pipeline="apollo", exec_mode="compiled"),
        normal(3, 5),
    )
    assert built.mod.imports[1:]
    assert_close(
        relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(x)).numpy(), np.sort(-x, 1)
    )


def test_system_libraries_with_equal_kernel_names_stay_apart(tmp_path):
    x, functions = (
        normal(3, 5),
        {"first_network_": (R.negative, np.negative), "second_network_": (R.abs, np.abs)},
    )
    for prefix, (ours, _) in functions.items():
        module = relax_module(lambda _, x, ours=ours: ours(x), x).with_attr("system_lib_prefix", prefix)
        relax.build(module, "llvm", relax_pipeline="apollo", system_lib=True).export_library(
            path := str(tmp_path / f"{prefix}.so")
        )
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    for prefix, (_, reference) in functions.items():
        main = relax.VirtualMachine(tvm.runtime.system_lib(prefix), tvm.cpu())["main"]
        assert_close(main(tvm.runtime.tensor(x)).numpy(), reference(x))


def test_at_layers_0_each_operator_is_one_kernel():
    x, w = normal(6, 40), normal(24, 40)
    module = relax_module(lambda _, x, w: R.nn.softmax(R.nn.relu(R.linear(x, w)) + relax.const(1.0)), x, w)
    model, y = apollo_tvm.compile(module, layers=0), np.exp(np.maximum(x @ w.T, 0))
    assert_close(model(x, w), y / y.sum(1, keepdims=True))
    assert [kernel.operators[-1].op for kernel in model.plan.kernels] == ["matmul", "relu", "add", "multiply"]


def test_the_fair_stock_tvm_is_scheduled_and_right():
    from apollo_tvm.bench.stock import stock_pipeline

    x, w, target = normal(12, 40), normal(40, 21), CpuTarget.spec_of()
    module = relax_module(lambda _, x, w: R.sum(R.nn.softmax(R.matmul(x, w)) * R.sum(x, 1, True), 0), x, w)
    lowered = stock_pipeline(target)(module)
    kernels = [each.script() for each in lowered.functions.values() if isinstance(each, tirx.PrimFunc)]
    assert kernels and all("T.vectorized" in each for each in kernels)
    main = relax.VirtualMachine(tvm.compile(lowered, target, relax_pipeline=None), tvm.cpu())["main"]
    assert_close(main(*map(tvm.runtime.tensor, (x, w))).numpy(), run_stock(module, x, w))
