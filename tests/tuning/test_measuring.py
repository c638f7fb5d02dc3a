"""Measuring while compiling: what is measured, what is kept, and that no result depends on it."""

import itertools
import json
import multiprocessing
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from tvm.target import Target, codegen

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.cost.records import Verdict, append, read_logs
from apollo_tvm.measure import measuring
from apollo_tvm.measure.stopwatch import Stopwatch
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cpu.target import CpuTarget
from tests.helpers import assert_close, machine, normal, on_x86, onnx_model

RATES = (5e10, 4e10, 2e10, 1e10, 5e5)
WORKLOAD = workloads.matmul(256, 512, 384)


@pytest.fixture(autouse=True)
def this_machine_and_idle():
    with (
        machine(name=codegen.llvm_get_system_cpu(), cores=1),
        mock.patch.object(measuring, "_of_this_process", {}),
        mock.patch.object(measuring, "_others_seconds", return_value=0),
    ):
        yield


@pytest.fixture
def probes():
    with mock.patch.object(CpuTarget, "measured_rates", return_value=RATES) as probes:
        yield probes


@pytest.fixture
def clock():
    """Each entrant takes `seconds[n]`, with the last for all further ones."""

    def times(entrants, rounds, threads):
        return np.tile(
            [clock.seconds[min(n, len(clock.seconds) - 1)] for n in range(len(entrants))], (rounds, 1)
        )

    with mock.patch.object(Stopwatch, "times", side_effect=times) as clock:
        clock.seconds = [1.0]
        yield clock


def compiled(**options):
    return apollo_tvm.compile(WORKLOAD.to_onnx(), **options)


def code_of(model):
    return model._program.code.linked().code


def test_real_probes_and_a_real_race_give_the_bits_of_an_unmeasured_build():
    timed, plain = compiled(), compiled(measure=False)
    assert [model.plan.kernels[0].chosen_by for model in (timed, plain)] == ["timing", "learned"]
    np.testing.assert_array_equal(timed(**WORKLOAD.inputs), plain(**WORKLOAD.inputs))
    assert_close(timed(**WORKLOAD.inputs), WORKLOAD.reference())
    rates = measuring.calibrated(target_of("cpu"), None).rates
    assert rates != target_of("cpu").rates and min(rates) > 0


def test_rates_and_verdicts_are_measured_once_and_kept_in_the_cache(probes, clock):
    compiled()
    measuring._of_this_process.clear()
    compiled(layers=2)  # another model's entry, with the same kernel
    assert (probes.call_count, clock.call_count) == (1, 1)


def test_only_a_clear_winner_replaces_the_cost_models_choice(probes, clock):
    codes = []
    for clock.seconds in ([1.0], [1.0, 0.99], [1.0, 0.8]):
        codes.append(code_of(compiled(cache=False)))
        measuring._of_this_process.clear()
    assert codes[0] == codes[1] != codes[2]


def test_the_code_does_not_depend_on_which_files_are_open(tmp_path):
    first = code_of(compiled(measure=False, cache=False))
    with open(tmp_path / "held", "w"):
        assert code_of(compiled(measure=False, cache=False)) == first


@pytest.mark.parametrize("idle_looks", [0, 2], ids=["from the start", "midway"])
def test_a_busy_machine_leaves_no_measurement_behind(probes, clock, idle_looks):
    looks = itertools.chain([0] * idle_looks, itertools.count(0, 1000))
    with mock.patch.object(measuring, "_others_seconds", lambda: next(looks)):
        assert compiled().plan.kernels[0].chosen_by == "learned"
    assert probes.call_count == (idle_looks > 0) and not measuring._of_this_process
    probes.reset_mock()
    assert compiled(layers=2).plan.kernels[0].chosen_by == "timing"
    probes.assert_called_once()


@on_x86
def test_nothing_is_timed_if_switched_off_for_another_cpu_or_for_a_small_graph(probes, clock):
    assert code_of(compiled(measure=False, cache=False)) == code_of(compiled(measure=False, cache=False))
    with machine(name="x86-64-v2"):
        compiled(target=Target({"kind": "llvm", "mcpu": "x86-64-v2"}))
    apollo_tvm.compile(workloads.matmul(16, 64, 64).to_onnx())
    assert not probes.called and not clock.called


def test_a_tuning_log_brings_its_own_rates(probes, clock, tmp_path):
    log = tmp_path / "log.jsonl"
    append(log, [Verdict("other", target_of("cpu").key, "1 stages", 0, 1, 1, rates=[r / 100 for r in RATES])])
    slow = compiled(tuning_log=log).plan.kernels[0].estimated_seconds
    assert not probes.called and slow > 30 * compiled().plan.kernels[0].estimated_seconds
    log.write_text(json.dumps(json.loads(log.read_text()) | {"rates": [0] * 5}))
    with pytest.raises(
        apollo_tvm.InputError, match="line 1: the field 'rates' holds a number that is not positive"
    ):
        read_logs(log)


@pytest.mark.parametrize("measure", [True, False])
def test_torch_compile_races_too(probes, clock, measure):
    plans, (a, b) = [], map(torch.tensor, WORKLOAD.inputs.values())
    torch.compiler.reset()
    options = {"on_plan": plans.append, "library": "never", "measure": measure}
    with mock.patch("torch.get_num_threads", return_value=1):
        assert_close(
            torch.compile(torch.mm, backend="apollo", options=options)(a, b).numpy(), WORKLOAD.reference()
        )
    assert plans[0].kernels[0].chosen_by == ("timing" if measure else "learned")


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it needs fork")
def test_a_child_that_is_forked_after_compiling_can_run_the_model():
    script = """
import os, signal, apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.measure import measuring, races
measuring._others_seconds = lambda: 0
races.NEAR = 100  # a race, whatever this machine's rates are
workload = workloads.matmul(256, 4096, 384)
model = apollo_tvm.compile(workload.to_onnx())
if not os.fork():
    signal.alarm(20)
    print(model.plan.kernels[0].chosen_by, model(**workload.inputs).shape, flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "timing (256, 384)\n"


def test_the_layers_of_a_deep_model_do_not_race(probes, clock):
    def layers(g, x):
        for n in range(6):
            x = g.apply("Softmax", x @ g.constant(normal(384, 384, seed=n)), axis=0)
        return x

    apollo_tvm.compile(onnx_model(layers, normal(256, 384)))
    assert probes.called and not clock.called
