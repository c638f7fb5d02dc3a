import pytest
import torch

from scripts.training import WORKLOADS
from tests.training.comparison import (
    assert_same_gradients,
    assert_same_losses,
    operators_in_torch,
    train,
)

STEPS = 20
CONTRACTIONS = {"mm", "addmm", "bmm", "convolution", "convolution_backward"}
# The deep models leave their many matmuls and convolutions to PyTorch, because those are slow to compile.
WITHOUT_LIBRARY = {"wide_and_deep", "deepfm"}


# One test for each workload, so that no two test processes compile the same one.
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in ("transformer", "yolo"))) for n in WORKLOADS]
)
def test_a_workload_trains_like_eager_with_no_unexpected_fallback(name):
    workload = WORKLOADS[name]
    batches = [workload.batch("small", seed) for seed in range(STEPS)]
    library, allowed = ("never", set()) if name in WITHOUT_LIBRARY else ("always", CONTRACTIONS)
    eager, ours = (
        train(workload.model("small", dropout=False), workload.optimizer, batches, options=options)
        for options in (None, {"library": library})
    )
    assert_same_gradients(ours, eager)
    torch.testing.assert_close(ours.buffers, eager.buffers)
    assert_same_losses(ours, eager)
    assert 3 <= len(ours.plans) <= 4, "forward, backward and update, whose first step may differ"
    assert operators_in_torch(ours) <= allowed


@pytest.mark.parametrize(("name", "millions"), [("bert", 110), ("transformer", 63), ("yolo", 62)])
def test_a_workload_has_the_published_number_of_weights(name, millions):
    with torch.device("meta"):
        model = WORKLOADS[name].model("gpu")
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == millions
