"""Tuning runs: on this machine, interrupted, with bad candidates, and on a pool of RPC servers."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import psutil
import pytest
from tvm import rpc
from tvm.rpc.tracker import Tracker
from typer.testing import CliRunner

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.cli import application
from apollo_tvm.cost.records import Measured, Verdict, read_logs
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.targets import target_of
from apollo_tvm.tuning import search, timing
from apollo_tvm.tuning.jobs import Builder, Call, Job, Runnable
from apollo_tvm.tuning.tuner import sites_of
from apollo_tvm.tuning.workers import Worker, server_count
from tests.helpers import assert_close, normal, onnx_model

SCRIPTS = Path(__file__).parents[2] / "scripts"
WORKLOAD = workloads.matmul(48, 32, 96)


@pytest.fixture
def model(tmp_path):
    onnx.save(WORKLOAD.to_onnx(), tmp_path / "small model.onnx")
    return str(tmp_path / "small model.onnx")


def tune(*arguments):
    with mock.patch("apollo_tvm.tuning.run.CHECK_SECONDS", 0.1):
        return CliRunner().invoke(application(), ["tune", *map(str, arguments)], catch_exceptions=False)


def measured(log):
    return [record for record in read_logs(log) if isinstance(record, Measured)] if log.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_run_logs_what_it_measures_and_the_log_then_hits(model, tmp_path):
    log = tmp_path / "log.jsonl"
    result = tune(model, "--budget", 0, "--log", log)
    assert result.exit_code == 0
    assert "candidates" in result.output
    assert len({record.choice for record in measured(log) if record.seconds}) == 1 + search.BATCH
    assert isinstance(read_logs(log)[-1], Verdict)
    tuned = apollo_tvm.compile(model, tuning_log=log)
    assert tuned.plan.tuning == {"hit": 1}
    assert_close(tuned(**WORKLOAD.inputs), WORKLOAD.reference())


@pytest.mark.parametrize("stop", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL])
def test_a_stopped_run_loses_nothing_and_goes_on(stop, model, tmp_path):
    log = tmp_path / "log.jsonl"
    command = [sys.executable, SCRIPTS / "tune.py", model, "--log", log, "--budget"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*command, "500"], stderr=subprocess.PIPE, text=True, env=environment) as run:
        wait_for(lambda: measured(log))
        workers = psutil.Process(run.pid).children()
        run.send_signal(stop)
        assert "Traceback" not in run.communicate()[1]
    wait_for(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))
    before = measured(log)
    subprocess.run([*command, "0"], check=True, capture_output=True)
    after = measured(log)
    assert after[: len(before)] == before
    assert len(after) - len(before) <= 1 + search.FINALISTS  # only the confirmation: nothing is tried twice
    assert isinstance(read_logs(log)[-1], Verdict)


def test_a_slower_model_goes_back_to_the_defaults(model, tmp_path):
    def flattering(self, job):
        return [1.0] + [0.5] * (len(job.candidates) - 1)

    log = tmp_path / "log.jsonl"
    with (
        mock.patch.object(Worker, "measure", flattering),
        mock.patch("apollo_tvm.tuning.run.side_by_side", lambda *_: [1.0, 1.1]),
    ):
        assert "keeps the defaults" in tune(model, "--budget", 0, "--log", log).output
    plain, tuned = (apollo_tvm.compile(model, tuning_log=each).plan.kernels[0] for each in (None, log))
    assert tuned.stages == plain.stages
    assert read_logs(log)[-1].choice == measured(log)[0].baseline


def test_a_wrong_a_crashing_and_a_hanging_candidate_each_cost_only_themselves(tmp_path):
    target = target_of("cpu")
    (site,) = sites_of(to_relax(WORKLOAD.to_onnx())[0], target, Options())
    builder = Builder(site, target, tmp_path)
    (good,) = builder.build([site.default])
    bodies = {"wrong": "return 0;", "crash": "__builtin_trap();", "hang": "for (volatile int n = 1; n;);"}
    source = "".join(f"int __tvm_ffi_{name}() {{ {body} }}" for name, body in bodies.items())
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "bad.so"], input=source, text=True, check=True
    )
    bad = [Runnable(tmp_path / "bad.so", (Call(name, ()),), {}) for name in bodies]
    worker = Worker(timing.Place(threads=1), limit_seconds=3)
    outcomes = worker.measure(Job([good, *bad, replace(good)], builder.results, 1, cold_weights=False))
    worker.close()
    assert outcomes[1:4] == [
        "its result differs from the default's",
        "the worker crashed",
        "no answer within 3 s",
    ]
    assert outcomes[0] > 0 < outcomes[4]


@pytest.mark.slow
def test_a_pool_outlives_one_of_its_servers(model, tmp_path):
    def kill_one_mid_run():
        wait_for(lambda: measured(log))
        servers[0].terminate()
        seen.append(len(measured(log)))

    log, seen = tmp_path / "log.jsonl", []
    with ExitStack() as stack:
        tracker = Tracker("127.0.0.1", 19190, 19390, silent=True)
        stack.callback(tracker.terminate)
        address = ("127.0.0.1", tracker.port)
        servers = [
            rpc.Server("127.0.0.1", 19400, 19600, key="board", tracker_addr=address, silent=True)
            for _ in "ab"
        ]
        for server in servers:
            stack.callback(server.terminate)
        wait_for(lambda: len(rpc.connect_tracker(*address).summary()["server_info"]) == 2)
        with pytest.raises(apollo_tvm.InputError, match="no server with the key 'gpu'; it has 'board'"):
            server_count(timing.Tracker(*address, "gpu"))
        killer = threading.Thread(target=kill_one_mid_run)
        killer.start()
        with mock.patch.object(search, "SHORTLIST", 4):
            result = tune(
                model,
                "--budget",
                500,
                "--log",
                log,
                "--rpc",
                f"127.0.0.1:{tracker.port}",
                "--key",
                "board",
                "--threads",
                1,
            )
        killer.join()
    assert result.exit_code == 0
    assert len(measured(log)) > seen[0] + search.BATCH
    assert not [record.failure for record in measured(log) if record.failure]
    assert apollo_tvm.compile(model, threads=1, tuning_log=log).plan.tuning == {"hit": 1}


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [(["--rpc", "127.0.0.1:1"], "together"), (["--rpc", "localhost", "--key", "k"], "HOST:PORT")],
)
def test_a_mistaken_option_is_named(arguments, problem, model, tmp_path):
    with pytest.raises(apollo_tvm.InputError, match=problem):
        tune(model, "--log", tmp_path / "log", *arguments)


def test_a_file_that_is_no_log_is_left_alone(model):
    before = Path(model).read_bytes()
    with pytest.raises(apollo_tvm.InputError, match="it is an input of this command"):
        tune(model, "--log", model)
    assert Path(model).read_bytes() == before


@pytest.mark.slow
def test_compare_stock_checks_times_and_plots(model, tmp_path):
    command = [
        sys.executable,
        SCRIPTS / "compare_stock.py",
        model,
        "--trials",
        "2",
        "--plot",
        tmp_path / "plot.svg",
    ]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "stock TVM, 2 trials" in printed and "schedules. The fastest peer (onnxruntime" in printed
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_a_kernel_that_cannot_be_measured_is_left_out(tmp_path):
    def graph(g, ids, x):
        return [g.constant(normal(10, 8))[g.apply("Sub", ids, [1000])], g.apply("Softmax", x)]

    arrays = {"x0": np.full(5000, 1003), "x1": normal(4, 16)}
    onnx.save(onnx_model(graph, *arrays.values()), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(apollo_tvm.InputError, match="give real ones with --inputs"):
        tune(tmp_path / "model.onnx", "--log", tmp_path / "log")
    result = tune(
        tmp_path / "model.onnx", "--inputs", tmp_path / "x.npz", "--budget", 0, "--log", tmp_path / "log"
    )
    assert "not tuned: " in result.output
    assert isinstance(read_logs(tmp_path / "log")[-1], Verdict)
