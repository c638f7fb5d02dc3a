import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "scripts" / "examples" / "train_ddp.py"
SAVE_WEIGHTS = """
import runpy, sys, torch
example = runpy.run_path(sys.argv[1])
torch.save(example["model"].state_dict(), f"{sys.argv[2]}/{example['rank']}-of-{example['processes']}.pt")
"""


@pytest.mark.slow
def test_two_processes_end_with_the_weights_of_one_on_the_joined_batch(tmp_path):
    (tmp_path / "save_weights.py").write_text(SAVE_WEIGHTS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *loopback, tmp_path / "save_weights.py", EXAMPLE, tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr

    with torch.compiler.set_stance("force_eager"):
        expected = runpy.run_path(str(EXAMPLE))["model"].cpu().state_dict()
    first, second = (torch.load(tmp_path / f"{rank}-of-2.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-6)
