import runpy
from pathlib import Path

import numpy as np
import pytest
from tvm import te

from apollo_tvm import md_hom
from tests.helpers import assert_close, normal, relax_module, run_relax

EXAMPLES = sorted((Path(__file__).parents[2] / "scripts" / "examples").glob("*.py"))
EXAMPLES = [
    each for each in EXAMPLES if each.stem not in ("train_ddp", "stream_text")
]  # other tests run these


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(each, marks=[pytest.mark.slow] * (each.stem in ("llama", "train_torch")))
        for each in EXAMPLES
    ],
    ids=lambda path: path.stem,
)
def test_an_example_checks_itself_and_reports(example, capsys, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "2")
    monkeypatch.setenv("TUNING_SECONDS", "0")
    monkeypatch.setattr("apollo_tvm.tuning.run.CHECK_SECONDS", 0.1)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_a_matmul_in_mdh_notation_is_scheduled_as_a_contraction():
    views = (lambda i, j, k: (i, k), lambda i, j, k: (k, j))
    transposed = md_hom(lambda a, b: a * b, ("++", "++", "+"), views, lambda i, j, k: (j, 0, i))
    a, b = normal(33, 20), normal(20, 47)
    got, plan = run_relax(lambda builder, a, b: builder.emit_te(transposed, a, b), a, b)
    assert_close(got, (a.astype(float) @ b).T[:, None])
    assert [kernel.form for kernel in plan.kernels] == ["contraction"]


def test_a_stencil_reads_one_input_through_several_views():
    views = [[lambda i: (i,), lambda i: (i + 2,)]]
    difference = md_hom(lambda left, right: right - left, ["++"], views, lambda i: (i,), extents=[98])
    x = normal(100)
    np.testing.assert_array_equal(run_relax(lambda b, x: b.emit_te(difference, x), x)[0], x[2:] - x[:-2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"combine": ("++", "mean")}, "combine may hold"),
        ({"out_view": lambda i, j: (j,)}, "out_view must list each"),
        ({"inp_view": [lambda i, j: (i,)]}, "1 coordinates, but its tensor has rank 2"),
        ({"inp_view": [lambda i, j: (i, j // 2)]}, "no input axis gives the extent of i2"),
        ({"inp_view": [lambda i, j: (i, j - 1)]}, "i2 - 1 may leave an axis of length 5"),
        ({"inp_view": [lambda i, j: (i, j * 0.5)]}, "is not integer arithmetic"),
        ({"out_view": lambda i, j: i // 2}, "no two points share an element"),
        ({"out_view": lambda i, j: i - 1}, "may leave an output's axis"),
        ({"out_shapes": [(3,)]}, "may leave an output's axis of length 3"),
        ({"out_view": [lambda i, j: i] * 2}, "f returns 1 values, but out_view has 2 views"),
        ({"combine": ("++", ("+", "max"))}, "one for each of the 1 results"),
        ({"extents": [4]}, "extents has 1 entries, and needs 2"),
        (
            {"inp_view": [lambda i, j: (i, j + 1)], "extents": [None, 5]},
            r"i2 \+ 1 may leave an axis of length 5",
        ),
        ({"inp_view": [lambda i, j: (i, i)]}, "i1 indexes axes of lengths"),
    ],
)
def test_a_malformed_operator_is_refused(changes, message):
    good = {"combine": ("++", "+"), "inp_view": [lambda i, j: (i, j)], "out_view": lambda i, j: (i,)}
    with pytest.raises(ValueError, match=message):
        relax_module(lambda builder, x: builder.emit_te(md_hom(lambda a: a, **good | changes), x), (4, 5))


def test_a_reducer_of_the_users_own_falls_back_with_its_reason():
    def sum_of_squares(x):
        k, reducer = (
            te.reduce_axis((0, 9)),
            te.comm_reducer(lambda a, b: te.sqrt(a * a + b * b), lambda _: 0.0),
        )
        return te.compute((4,), lambda i: reducer(x[i, k], k))

    x = normal(4, 9)
    got, plan = run_relax(lambda builder, x: builder.emit_te(sum_of_squares, x), x)
    assert_close(got, np.linalg.norm(x, axis=1))
    assert [kernel.fallback for kernel in plan.kernels] == ["it reduces with an operator of its own"]
