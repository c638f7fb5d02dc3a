"""A few of PyTorch's own operator samples. scripts/check_opinfo.py runs those of every operator."""

import pytest

from devtools.fuzz.findings import IN_TORCH, RIGHT
from devtools.fuzz.opinfo import Sample, attempt

SAMPLES = {
    Sample("cumprod", "float32", 6, False): IN_TORCH,
    Sample("index_select", "float32", 0, False): RIGHT,
    Sample("min.reduction_with_dim", "bool", 2, False): RIGHT,
    Sample("native_batch_norm", "bfloat16", 2, False): RIGHT,
    Sample("native_dropout_backward", "int32", 7, False): RIGHT,
    Sample("neg", "uint8", 0, False): RIGHT,
    Sample("sign", "bool", 0, True): RIGHT,
}


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_sample_gives_what_eager_mode_does_and_runs_where_it_should(sample):
    assert attempt(sample) == SAMPLES[sample]
