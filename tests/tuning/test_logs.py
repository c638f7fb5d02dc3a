"""Tuning logs: reading them as users keep them, and applying them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.cost.records import Verdict, append, prepare_for_appending, read_logs
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.plan.choices import choice_text
from apollo_tvm.targets import target_of
from apollo_tvm.tuning.tuner import sites_of
from devtools.fuzz.generate import RandomGraph
from tests.helpers import assert_close, codes, machine, normal, relax_module

X, W = normal(96, 64), normal(64, 200)
WANT = np.exp(X.astype(float) @ W) / np.exp(X.astype(float) @ W).sum(1, keepdims=True)
VERSION_1 = (
    '{"version":1,"kind":"measured","kernel":"k","hardware":"h","choice":"1 stages","time":1,"source":"m",'
    '"seconds":2e-3,"baseline":"1 stages i1/8","baseline_seconds":3e-3,"prior_seconds":[1e-3],'
    '"features":[[1.0]],"feature_set":1,"failure":null}\n'
    '{"version":1,"kind":"verdict","kernel":"k","hardware":"h","choice":"1 stages","time":2,'
    '"seconds":2e-3,"default_seconds":3e-3}\n'
)


def module():
    return relax_module(lambda _, x: R.nn.softmax(R.matmul(x, relax.const(W))), X)


def only_site():
    (site,) = sites_of(module(), target_of("cpu"), Options())
    return site


def verdict(site, choice, time=1.0):
    return Verdict(site.key, site.hardware.key, choice, time, 1e-3, 2e-3)


def written(path, *records):
    append(path, records)
    return path


def test_a_verdict_sets_the_tile_and_the_plan_says_so(tmp_path):
    log = written(tmp_path / "log.jsonl", verdict(only_site(), "4 stages i1/4 vectors=2"))
    assert apollo_tvm.compile(module()).plan.kernels[0].chosen_by == "learned"  # and now it is cached
    model = apollo_tvm.compile(module(), tuning_log=log)
    assert_close(model(X), WANT)
    assert (model.plan.kernels[0].tile, model.plan.kernels[0].chosen_by) == ("4 of 96", "tuning log")
    assert model.plan.tuning == {"hit": 1}
    assert apollo_tvm.Plan.of(apollo_tvm.pipeline(tuning_log=tmp_path)(module())) == model.plan


def test_a_verdict_can_split_a_kernel(tmp_path):
    log = written(tmp_path / "log.jsonl", verdict(only_site(), "1 stages; 3 stages i1/8"))
    model = apollo_tvm.compile(module(), tuning_log=str(log))
    assert_close(model(X), WANT)
    assert codes(model.plan) == {"tuning"}


def test_the_latest_verdict_counts_however_logs_are_joined(tmp_path):
    site = only_site()
    old = written(tmp_path / "old", verdict(site, "4 stages i1/4", 1))
    new = written(tmp_path / "new", verdict(site, "4 stages i1/8", 2))
    (tmp_path / "joined").write_bytes(new.read_bytes() + old.read_bytes())
    for logs in ([old, new], tmp_path / "joined"):
        assert apollo_tvm.compile(module(), tuning_log=logs).plan.kernels[0].tile == "8 of 96"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"kernel": "another"}, "not in the log"),
        ({"hardware": "sm_80"}, "tuned for sm_80, not for test"),
        ({"choice": "4 stages i7/3"}, "lacks the schedule"),
        ({"choice": "nonsense"}, "lacks the schedule"),
    ],
)
def test_a_miss_has_its_reason(change, reason, tmp_path):
    record = Verdict(**vars(verdict(only_site(), "4 stages i1/4")) | change)
    model = apollo_tvm.compile(module(), tuning_log=written(tmp_path / "log", record))
    assert_close(model(X), WANT)
    (why,) = model.plan.tuning
    assert reason in why


def test_a_kernel_has_one_key_in_every_process():
    code = "import sys; sys.path.append('scripts')\n"
    code += "from tests.tuning.test_logs import *\nwith machine(): print(only_site().key)"
    root = Path(__file__).parents[2]
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True, check=True
    )
    with machine():
        assert printed.stdout.strip() == only_site().key


@settings(max_examples=20)
@given(seed=st.integers(0, 2**32))
def test_every_candidate_is_right(seed, tmp_path_factory):
    graph, random = RandomGraph(seed, 8), np.random.default_rng(seed)
    verdicts = []
    for site in sites_of(to_relax(graph.model)[0], target_of("cpu"), Options()):
        choices = [(loop,) for loop in site.loops(site.stages)]
        verdicts.append(verdict(site, choice_text(choices[random.integers(len(choices))])))
    log = written(tmp_path_factory.mktemp("logs") / "log", *verdicts)
    model = apollo_tvm.compile(graph.model, tuning_log=log)
    assert_close(model(**graph.inputs), graph.expected, 2e-4)
    assert set(model.plan.tuning) <= {"hit"}


@pytest.mark.parametrize(
    "saved",
    [
        VERSION_1,
        VERSION_1.rstrip(),
        VERSION_1.replace("\n", "\r\n"),
        "\ufeff" + VERSION_1.replace("}\n{", "}\n\n\ufeff{") + "  \n",
    ],
)
def test_format_version_1_opens_however_it_was_saved(saved, tmp_path):
    log = tmp_path / "log"
    log.write_bytes(saved.encode())
    records = read_logs(log)
    assert [record.seconds for record in records] == [2e-3, 2e-3]
    prepare_for_appending(log)
    assert read_logs(written(log, *records)) == records * 2


def test_a_cut_off_last_line_costs_only_that_line(tmp_path):
    log, first = tmp_path / "log", VERSION_1.index("\n") + 1
    for length in range(first, len(VERSION_1) - 1):
        log.write_text(VERSION_1[:length])
        (record,) = read_logs(log)
        prepare_for_appending(log)
        assert read_logs(written(log, record)) == [record] * 2


def test_logs_of_killed_runs_can_be_joined(tmp_path):
    log, first = tmp_path / "log", VERSION_1.index("\n") + 1
    log.write_text(VERSION_1)
    both = read_logs(log)
    for length in range(first, len(VERSION_1)):
        killed, kept = VERSION_1[:length], both[: 1 + (length == len(VERSION_1) - 1)]
        log.write_text(killed + killed + "\ufeff" + VERSION_1 + VERSION_1[: length % 14] + killed, "utf-8")
        assert read_logs(log) == kept + kept + both + kept
        prepare_for_appending(log)
        assert read_logs(written(log, *both)) == kept + kept + both + kept + both


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"version":1,"kind":"verd', "not a line of JSON"),
        (b"\xff\xfe\x00", "can't decode"),
        (b"[1, 2]", "not a record"),
        (b'{"version":2}', "format version 2"),
        (json.dumps(json.loads(VERSION_1.split("\n")[1]) | {"time": "noon"}).encode(), "'time'"),
    ],
)
def test_other_damage_is_named_by_file_and_line(line, problem, tmp_path):
    (tmp_path / "my log").write_bytes(VERSION_1.encode() + line + b"\n" + VERSION_1.encode())
    with pytest.raises(apollo_tvm.InputError, match=f"my log, line 3: .*{problem}"):
        apollo_tvm.compile(module(), tuning_log=tmp_path / "my log")


def test_a_missing_log_is_an_error(tmp_path):
    with pytest.raises(apollo_tvm.InputError, match="cannot read the tuning log"):
        apollo_tvm.pipeline(tuning_log=tmp_path / "absent.jsonl")
