"""Layers II and III on CUDA."""

import re
from unittest import mock

import numpy as np
import pytest
import tvm
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from tvm.relax import op as R

from apollo_tvm.bench import workloads as w
from apollo_tvm.lower.kernels import _joined
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.schedule.layout import TiledStage, TileGroup
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cuda.codegen import nvrtc
from apollo_tvm.targets.cuda.target import CudaTarget
from apollo_tvm.tir_passes.stitch_parallel import StitchParallel
from apollo_tvm.tir_passes.tile_loops import refusal_of
from devtools.emulator import EmulationError
from relay_passes.expr.index import ZERO, Axis, as_index
from relay_passes.expr.scalar import Buffer, Fold, load
from tests.cuda.devices import emulated, kernel_bodies, needs_emulator, needs_nvrtc, sources_and_plan
from tests.helpers import assert_close, codes, normal, onnx_text, relax_module


def test_layer_norm_stays_in_registers():
    sources, plan = sources_and_plan(w.residual_layer_norm().to_onnx())
    assert len(plan.kernels) == 1
    assert "apollo::exchange" in kernel_bodies(sources)
    assert not re.search("__shared__|__syncthreads", kernel_bodies(sources))


def long_attention():
    return w.attention(heads=12, length=512, depth=16)


@needs_emulator
def test_attention_is_one_kernel_through_shared_memory():
    workload = long_attention()
    model = emulated(workload.to_onnx())
    assert_close(model(**workload.inputs), workload.reference())
    assert len(model.launches) == 1
    assert model.launches[0].shared_bytes > 0


@needs_emulator
def test_a_removed_barrier_is_caught():
    workload = w.attention(2, 64, 32)
    (source,) = emulated(workload.to_onnx()).sources.values()
    barriers = [found.span() for found in re.finditer(r"__syncthreads\(\);", source)]
    caught = []
    for start, end in barriers:
        model = emulated(workload.to_onnx(), edit=lambda text, a=start, b=end: text[:a] + text[b:])
        try:
            assert_close(model(**workload.inputs), workload.reference())
        except EmulationError as error:
            caught.append(str(error))
    # A stage begins its use of shared memory with a barrier, even where another has just passed.
    assert len(caught) >= len(barriers) // 2 > 0
    assert any("race" in message for message in caught)


@needs_emulator
def test_a_removed_bounds_guard_is_caught():
    x = normal(5001)
    module = relax_module(lambda _, x: R.exp(x), x)
    assert_close(emulated(module)(x), np.exp(x))
    unguarded = emulated(module, edit=lambda text: re.sub(r"\(\w+ >= 0\)", "true", text))
    with pytest.raises(EmulationError, match="out of bounds"):
        unguarded(x)


@needs_emulator
def test_shared_memory_is_within_the_limit_of_the_architecture():
    workload = w.attention(heads=1, length=1024, depth=16)
    model = emulated(workload.to_onnx(), target=CudaTarget.spec_of("sm_75"))
    assert_close(model(**workload.inputs), workload.reference())
    assert max(launch.shared_bytes for launch in model.launches) <= 64 << 10


@needs_emulator
def test_a_reduction_that_its_tile_makes_a_contraction_gets_a_contractions_block():
    """Within one channel, a depthwise filter is shared by all positions."""
    model = onnx_text(
        "(float[1,1,7,24] x, float[1,16,12,256] b, float[16,1,1,2] w) => (float[] y)",
        """a = Conv<pads=[0,1,0,1], strides=[2,2]>(x, f)
        p = MatMul(a, b)
        q = AveragePool<kernel_shape=[2,2], pads=[0,1,0,1], strides=[2,2], count_include_pad=1>(p)
        y = Conv<group=16, pads=[0,0,4,1], strides=[2,3]>(q, w)""",
    )
    inputs = {"x": normal(1, 1, 7, 24), "b": normal(1, 16, 12, 256), "w": normal(16, 1, 1, 2)}
    model.graph.initializer.append(numpy_helper.from_array(normal(16, 1, 3, 3), "f"))
    assert_close(emulated(model)(**inputs), ReferenceEvaluator(model).run(None, inputs)[0])


@needs_nvrtc
def test_a_spill_goes_back_to_the_planner():
    def compile_source(source, arch):
        return real(re.sub(r"__launch_bounds__\(.*?\)", "__launch_bounds__(1024, 2)", source), arch)

    real, graph = nvrtc.compile_source, w.residual_layer_norm(1 << 15, 768).to_onnx()
    always_ask = mock.patch("apollo_tvm.targets.cuda.codegen.limits._may_spill", return_value=True)
    with mock.patch.object(nvrtc, "compile_source", compile_source), always_ask:
        _, plan = sources_and_plan(graph)
    assert len(plan.kernels) > 1
    assert "spill" in codes(plan)


@needs_emulator
def test_independent_branches_take_ranges_of_blocks():
    x, y, z = normal(50, 300), normal(70, 90), normal(5000)
    module = relax_module(lambda _, x, y, z: (R.sum(x, 1), R.permute_dims(y), R.exp(z)), x, y, z)
    apart, packed = emulated(module, layers=2), emulated(module, layers=3)
    for model in (apart, packed):
        assert_close(model(x, y, z), (x.sum(1, float), y.T, np.exp(z)))
    assert [launch.grid for launch in packed.launches] == [sum(launch.grid for launch in apart.launches)]
    assert packed.launches[0].shared_bytes == max(launch.shared_bytes for launch in apart.launches)


def test_branches_with_unequal_blocks_are_refused():
    def total(length):
        axis = Axis("i", as_index(length))
        x, y = Buffer("x", "float32", axis.extent), Buffer("y", "float32", as_index(1))
        mdh = Mdh((), (axis,), (store(y, ZERO, Fold("add", load(x, axis.index))),))
        return (
            target_of(CudaTarget.spec_of("sm_90")).schedule(TileGroup((TiledStage(mdh, ()),), (y,))).function
        )

    both = tvm.IRModule({"both": _joined([total(100), total(30_000)], [(0, 1), (2, 3)])})
    assert refusal_of(StitchParallel()(both)["both"]).code == "block-size"


def test_a_launch_stays_within_the_limit_on_arguments():
    def sums(_, *xs):
        return tuple(sum(xs[at + 1 : at + 14], xs[at]) for at in range(0, len(xs), 14))

    with mock.patch.object(nvrtc, "is_installed", lambda: False):
        sources, plan = sources_and_plan(relax_module(sums, *[(8,)] * 14 * 40))
    assert 1 < len(plan.kernels) < 5
    assert all(line.count("__restrict__") <= 512 for line in kernel_bodies(sources).splitlines())


@pytest.mark.parametrize("arch", ["sm_7", "90", "sm_83"])
def test_an_unknown_architecture_is_named(arch):
    with pytest.raises(ValueError, match=f"{arch}.*sm_75"):
        CudaTarget.spec_of(arch)
