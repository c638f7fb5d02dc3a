"""A few of PyTorch's own operator samples. scripts/check_opinfo.py runs those of every operator."""

import pytest

from devtools.fuzz.findings import IN_TORCH, RIGHT
from devtools.fuzz.opinfo import Sample, attempt

FOUND = [
    Sample("cumprod", "float32", 6, False),
    Sample("index_select", "float32", 0, False),
    Sample("min.reduction_with_dim", "bool", 2, False),
    Sample("native_batch_norm", "bfloat16", 2, False),
    Sample("native_dropout_backward", "int32", 7, False),
    Sample("neg", "uint8", 0, False),
    Sample("sign", "bool", 0, True),
]


@pytest.mark.parametrize("sample", FOUND, ids=str)
def test_a_sample_gives_what_eager_mode_does(sample):
    assert attempt(sample) in (RIGHT, IN_TORCH)
