# ruff: noqa: F811
import json

import pytest
import tvm

CUDA = ["mdh_mask", "--target", "cuda"]


def test_explain_prints_cuda_without_a_gpu(cli):
    code, printed = cli(
        "explain", *CUDA, "--arch", "sm_80", "--atomics", "--source", "--language", "cuda", "--json"
    )
    data = json.loads(printed)
    assert code == 0
    assert all("__global__" in data["sources"][kernel["name"]] for kernel in data["kernels"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", *CUDA, "--source", "--language", "asm"], "no language 'asm'; choose from tir, cuda"),
        (["explain", "mdh_mask", "--source", "--language", "cuda"], "a cpu target has no language 'cuda'"),
        (["run", "mdh_mask", "--arch", "sm_90"], "--arch needs --target cuda"),
        (["run", "mdh_mask", "--atomics"], "--atomics needs --target cuda"),
        (["explain", *CUDA, "--arch", "hopper"], "hopper"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, message):
    code, _ = cli(*arguments)
    assert message in code
    assert "\n" not in code


@pytest.mark.skipif(tvm.cuda().exist, reason="this machine has a GPU")
@pytest.mark.parametrize("command", [["run"], ["explain", "--profile"]])
def test_a_missing_gpu_is_reported_before_the_model_is_read(cli, command):
    code, _ = cli(*command, "absent.onnx", "--target", "cuda")
    assert code.startswith("error: cannot run a CUDA model: this machine has no CUDA GPU")
