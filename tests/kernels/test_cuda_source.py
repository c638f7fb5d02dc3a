import shutil
import subprocess

import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.relax import op as R

import apollo_tvm
from tests.helpers import normal, relax_module

TARGET = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
FORMS = {
    "element-wise": lambda _, x: R.sigmoid(R.tanh(x)),
    "broadcast": lambda _, x: R.expand_dims(R.nn.relu(x), 0) * R.reshape(R.arange(3.0), (3, 1, 1, 1, 1)),
    "transpose": lambda _, x: R.permute_dims(x),
    "window": lambda _, x: R.nn.max_pool2d(x, 3, 2, 1),
    "all-reduce": lambda _, x: R.sum(x),
    "x-reduce": lambda _, x: R.take(x, R.argmax(R.nn.softmax(x), 3), 2),
    "y-reduce": lambda _, x: R.max(x, 2),
    "contraction": lambda _, x: R.nn.gelu(R.matmul(x, x)),
}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize("form", FORMS)
def test_nvcc_compiles_each_canonical_form(form, tmp_path):
    batch = tirx.Var("batch", "int64") if form == "y-reduce" else 2
    module = apollo_tvm.pipeline(TARGET)(relax_module(FORMS[form], (batch, 9, 100, 100)))
    plan = apollo_tvm.Plan.of(module)
    assert form in [kernel.form for kernel in plan.kernels]
    assert not plan.fallbacks
    for built in module.attrs["external_mods"]:
        source = built.imports[0].inspect_source("cuda")
        assert "blockIdx.x" in source
        (tmp_path / "kernel.cu").write_text(source)
        subprocess.run(["nvcc", "-cubin", "-arch=sm_90", "kernel.cu"], cwd=tmp_path, check=True)


@pytest.mark.skipif(tvm.cuda().exist, reason="this machine has a GPU")
def test_running_without_a_gpu_says_so():
    model = apollo_tvm.compile(relax_module(lambda _, x: R.exp(x), (4,)), target="cuda")
    with pytest.raises(RuntimeError, match="no CUDA GPU"):
        model(normal(4, dtype=np.float32))
