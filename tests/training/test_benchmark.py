import math

import pytest

from scripts.training.benchmark.measure import disagreement
from scripts.training.benchmark.report import as_json
from scripts.training.benchmark.results import Job, Measurement, Row, Turn, WarmUp


@pytest.mark.parametrize(
    ("losses", "noise", "step"),
    [
        ((10.001, 9.05), 0, None),
        ((10.1, 9), 0.02, None),
        ((10.1, 9), 0, 1),
        ((10, 10), 0.02, 2),
        ((10, math.nan), 1, 2),
    ],
)
def test_a_loss_may_differ_from_eagers_only_by_rounding_and_dropout(losses, noise, step):
    failure = disagreement(WarmUp(losses, 0), WarmUp((10, 9), 0), noise)
    assert failure is None if step is None else f"step {step}" in failure


def test_a_speedup_is_the_geometric_mean_of_medians_and_no_failure_is_left_out():
    def row(*seconds, failure=None):
        engines = {"eager": Measurement(turns=[Turn(8, 100)])}
        engines["apollo-3"] = Measurement(turns=[Turn(each, 110) for each in seconds], failure=failure)
        return Row(Job("bert", "cpu", 2, "cpu", True, "measured"), engines)

    rows = [row(4, 3, 40), row(1)]
    assert as_json(rows)["speedup_over"]["eager"]["apollo-3"] == pytest.approx(4)
    assert as_json(rows)["rows"][0]["engines"]["apollo-3"]["samples_per_second"] == 0.5
    assert as_json([*rows, row(1, failure="wrong")])["speedup_over"]["eager"]["apollo-3"] is None
