"""What a TVM user can put in place of our steps, or between them."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, s_tir, te, tirx
from tvm.relax import op as R
from tvm.s_tir import dlight

import apollo_tvm
import relay_passes
from apollo_tvm import Plan, passes
from tests.helpers import assert_close, normal, relax_module, tiny_tiles

X, W, Y = normal(64, 24), normal(24, 40), normal(64, 40)
CUDA = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})


def graph(_, x, y):
    return relax.Tuple([R.nn.softmax(R.matmul(x, relax.const(W))), R.nn.softmax(y, 0)])


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


MODULE = relax_module(graph, X, Y)
OPEN = relax_module(graph, [tirx.Var("n", "int64"), 24], Y)
EXPECTED = [softmax(X.astype(float) @ W, 1), softmax(Y.astype(float), 0)]
MATMUL = relax_module(lambda _, x: R.nn.relu(R.matmul(x, relax.const(W))), X)


@pytest.fixture(autouse=True)
def packing_always_pays(monkeypatch):
    monkeypatch.setattr("apollo_tvm.plan.packing.LEAST_GAIN", -10)


def results(lowered, *arrays):
    main = relax.VirtualMachine(tvm.compile(lowered, "llvm", relax_pipeline=None), tvm.cpu())["main"]
    found = main(*map(tvm.runtime.tensor, arrays))
    return found.numpy() if isinstance(found, tvm.runtime.Tensor) else tuple(each.numpy() for each in found)


@tvm.instrument.pass_instrument
class Seen:
    def __init__(self):
        self.before, self.after = {}, {}

    def run_before_pass(self, module, info):
        self.before[str(info.name)] = module

    def run_after_pass(self, module, info):
        self.after[str(info.name)] = module


def kernels(module):
    return {name.name_hint: f for name, f in module.functions_items() if "apollo.kernel" in f.attrs}


def loops(module):
    return sum(f.script().count("T.parallel") for f in kernels(module).values())


def by_hand(*middle, target=None, **options):
    steps = [passes.Partition(target), passes.FuseLoops(target, **options), *middle, passes.Build()]
    return tvm.transform.Sequential(steps)


@pytest.mark.parametrize(
    ("module", "target"), [(MODULE, None), (OPEN, None), (MODULE, CUDA)], ids=["fixed", "open", "cuda"]
)
def test_the_hand_made_sequence_gives_what_the_pipeline_gives(module, target):
    sequence = by_hand(passes.StitchMemory(), passes.StitchParallel(), target=target)
    with tvm.transform.PassContext(instruments=[ours := Seen()]):
        expected = apollo_tvm.pipeline(target)(module)
    with tvm.transform.PassContext(instruments=[theirs := Seen()]):
        got = sequence(module)
    assert Plan.of(got) == Plan.of(expected)
    tvm.ir.assert_structural_equal(*(each.before["BuildKernels"] for each in (ours, theirs)))
    if module is MODULE and target is None:
        stages = sum(len(kernel.stages) for kernel in Plan.of(got).kernels)
        assert [loops(theirs.after[name]) for name in ("FuseLoops", "StitchMemory", "StitchParallel")] == [
            stages,
            2,
            1,
        ]
        assert_close(results(got, X, Y), EXPECTED)


@pytest.mark.parametrize("missing", ["StitchMemory", "StitchParallel"])
@pytest.mark.parametrize("module", [MODULE, OPEN], ids=["fixed", "open"])
def test_a_layer_that_is_left_out_is_right_and_shows_in_the_plan(missing, module):
    with tiny_tiles() if module is OPEN and missing == "StitchMemory" else tvm.transform.PassContext():
        lowered = by_hand(
            *(getattr(passes, n)() for n in ("StitchMemory", "StitchParallel") if n != missing)
        )(module)
    assert_close(results(lowered, X, Y), EXPECTED)
    assert any(
        f"{missing} did not run" in rule for kernel in Plan.of(lowered).kernels for rule in kernel.rules
    )


def test_layer_one_follows_the_partition_passes_too():
    names = ("Decompose", "Simplify", "Legalize", "SeparateOutputs", "ExtractSubgraphs", "Aggregate")
    steps = [*(getattr(relay_passes, name)() for name in names), passes.FuseLoops(layers=1), passes.Build()]
    lowered = tvm.transform.Sequential(steps)(MODULE)
    assert_close(results(lowered, X, Y), EXPECTED)
    assert {len(kernel.stages) for kernel in Plan.of(lowered).kernels} == {1}


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([passes.FuseLoops()], "run Partition"),
        ([passes.Partition(), passes.StitchMemory()], "has no kernels yet"),
        ([by_hand(), passes.StitchParallel()], "is already built"),
        ([passes.Partition(), passes.FuseLoops(), passes.FuseLoops()], "already has them"),
        ([by_hand(target=CUDA)], "StitchMemory did not run; give FuseLoops fewer layers"),
    ],
)
def test_passes_out_of_order_are_named(steps, problem):
    with pytest.raises(ValueError, match=problem):
        tvm.transform.Sequential(steps)(MODULE)


def tir_pass(change):
    return tirx.transform.prim_func_pass(lambda function, *_: change(function), opt_level=4, name="mine")


def test_a_tir_pass_rewrites_the_stitched_kernels():
    def doubled(function):
        def change(store):
            mine = store.buffer.same_as(function.params[-1])
            return tirx.BufferStore(store.buffer, store.value + store.value, store.indices) if mine else store

        seen.append((str(function.attrs["global_symbol"]), function.script().count("T.parallel")))
        return tirx.PrimFunc(
            function.params, tvm_ffi.structural_map(function.body, (tirx.BufferStore, change))
        )

    seen, x = [], normal(8, 64)
    lowered = apollo_tvm.pipeline(tir_passes=[tir_pass(doubled)])(
        relax_module(lambda _, x: R.nn.softmax(x), x)
    )
    assert seen == [(Plan.of(lowered).kernels[0].name, 1)]
    assert_close(results(lowered, x), 2 * softmax(x.astype(float), 1))


@pytest.mark.parametrize(
    ("options", "error", "problem"),
    [
        ({"tir_passes": [tirx.transform.UnrollLoop]}, TypeError, "UnrollLoop, which is no TVM pass"),
        ({"tir_passes": tir_pass(lambda f: f)}, TypeError, "a list of TVM passes"),
        (
            {"tir_passes": [tir_pass(lambda f: tirx.PrimFunc([], f.body))]},
            ValueError,
            "mine changed the parameters",
        ),
        (
            {"tir_passes": [tvm.transform.module_pass(lambda *_: tvm.IRModule(), 0, "mine")]},
            ValueError,
            "removed",
        ),
        (
            {"schedules": {"conv*": print}},
            ValueError,
            "no kernel is named 'conv.'; those with stages are contraction_0",
        ),
        ({"schedules": [print]}, TypeError, "maps the names of kernels"),
        ({"schedules": {"*": "dlight"}}, TypeError, "is a str; give a function"),
        ({"schedules": {"*": dlight.gpu.Matmul}}, TypeError, "give an instance"),
        ({"schedules": {"*": lambda _: 5}}, TypeError, "returned a int"),
        (
            {"schedules": {"*": lambda _: tirx.PrimFunc([], tirx.Evaluate(0))}},
            ValueError,
            "changed the function's",
        ),
    ],
)
def test_a_misused_extension_is_named(options, error, problem):
    with pytest.raises(error, match=problem):
        apollo_tvm.pipeline(**options)(MATMUL)


def test_a_stage_is_given_as_te_over_its_canonical_axes():
    batched = relax_module(lambda _, x: R.matmul(x, relax.const(W)), (3, 5, 24))
    explained = apollo_tvm.explain(batched)
    tensors = explained.te(explained.plan.kernels[0].name)
    assert [list(map(int, each.shape)) for each in tensors] == [[15, 24], [24, 40], [15, 40]]
    arrays = [tvm.runtime.tensor(each) for each in (X[:15], W, np.zeros((15, 40), "float32"))]
    tvm.compile(te.create_prim_func(tensors), "llvm")(*arrays)
    assert_close(arrays[2].numpy(), X[:15].astype(float) @ W)
    with pytest.raises(ValueError, match="those that do are contraction_0"):
        explained.te("other")


def test_a_hand_written_schedule_takes_the_place_of_ours():
    def by_rows(schedule):
        rows, columns, depth = schedule.get_loops(schedule.get_sblock("stage0_fold0"))
        schedule.reorder(depth, columns)
        schedule.parallel(rows)
        schedule.vectorize(columns)

    lowered = apollo_tvm.pipeline(schedules={"contraction_0": by_rows})(MATMUL)
    assert [kernel.scheduled_by for kernel in Plan.of(lowered).kernels] == ["by_rows"]
    assert "T.vectorized" in lowered[Plan.of(lowered).kernels[0].name].script()
    assert "external_mods" not in lowered.attrs or not len(lowered.attrs["external_mods"])
    assert_close(results(lowered, X), np.maximum(X.astype(float) @ W, 0))


def test_dlight_schedules_what_its_rule_fits():
    both = relax_module(lambda _, x, y: relax.Tuple([R.matmul(x, relax.const(W)), R.exp(y)]), X, Y)
    lowered = apollo_tvm.pipeline(CUDA, layers=1, schedules={"*": dlight.gpu.Matmul()})(both)
    assert sorted(kernel.scheduled_by for kernel in Plan.of(lowered).kernels) == [
        "apollo-tvm (dlight's Matmul declined it)",
        "dlight's Matmul",
    ]
    assert "threadIdx" in lowered["contraction_0_scheduled"].script()
    tvm.compile(lowered, CUDA, relax_pipeline=None)


def test_a_meta_schedule_database_is_asked_for_the_kernels_te():
    from tvm.s_tir import meta_schedule as ms

    function = te.create_prim_func(apollo_tvm.explain(MATMUL).te("contraction_0"))
    schedule, database = s_tir.Schedule(function), ms.database.MemoryDatabase()
    workload = database.commit_workload(schedule.mod)
    schedule.parallel(schedule.get_loops(schedule.get_sblock("stage0_fold0"))[0])
    database.commit_tuning_record(
        ms.database.TuningRecord(schedule.trace, workload, [1e-5], tvm.target.Target("llvm"))
    )
    lowered = apollo_tvm.pipeline(schedules={"contraction_*": database})(MATMUL)
    assert [kernel.scheduled_by for kernel in Plan.of(lowered).kernels] == ["MetaSchedule"]
    assert "T.parallel" in lowered["contraction_0_scheduled"].script()
    assert_close(results(lowered, X), np.maximum(X.astype(float) @ W, 0))


def unchanged(_schedule):
    pass


def test_a_kernel_with_open_sizes_and_several_results_is_te_too():
    lowered = apollo_tvm.pipeline(schedules={"*": unchanged})(OPEN)
    assert {kernel.scheduled_by for kernel in Plan.of(lowered).kernels} == {"unchanged"}
    assert_close(results(lowered, X, Y), EXPECTED)


def test_the_steps_of_a_split_reduction_are_te_too():
    x = normal(300_007)
    lowered = apollo_tvm.pipeline(schedules={"*": unchanged})(relax_module(lambda _, x: R.sum(x * x), x))
    assert [kernel.scheduled_by for kernel in Plan.of(lowered).kernels] == ["unchanged"] * 2
    assert_close(results(lowered, x), (x.astype(float) ** 2).sum(), 1e-4)
