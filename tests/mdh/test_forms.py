import pytest
from tvm.relax import op as R

import apollo_tvm
from tests.helpers import relax_module


def only_stage(graph, *shapes):
    (kernel,) = apollo_tvm.compile(relax_module(graph, *shapes), layers=1).plan.kernels
    (stage,) = kernel.stages
    return stage


IJ, IJK, FIVE = "(i1, i2)", "(i1, i2, i3)", "(i1, i2, i3, i4, i5)"
TABLE_ONE = {
    "Mul": (R.multiply, [(4, 6)] * 2, f"{IJ} ↦ {IJ}", "*, (++, ++)", f"x0: {IJ} ↦ {IJ}, x1: {IJ} ↦ {IJ}"),
    "Sub": (R.subtract, [(4, 6)] * 2, f"{IJ} ↦ {IJ}", "-, (++, ++)", f"x0: {IJ} ↦ {IJ}, x1: {IJ} ↦ {IJ}"),
    "ExpandDims": (
        lambda x: R.expand_dims(x, 1),
        [(4, 6, 5)],
        f"{IJK} ↦ (i1, 0, i2, i3)",
        "id, (++, ++, ++)",
        f"x0: {IJK} ↦ {IJK}",
    ),
    "BiasAddGrad": (lambda x: R.sum(x, 0), [(40, 60)], f"{IJ} ↦ (i2)", "id, (+, ++)", f"x0: {IJ} ↦ {IJ}"),
    "BatchMatMul": (
        R.matmul,
        [(2, 3, 4, 5), (2, 3, 5, 6)],
        f"{FIVE} ↦ (i1, i2, i3, i4)",
        "*, (++, ++, ++, ++, +)",
        f"x0: {FIVE} ↦ (i1, i2, i3, i5), x1: {FIVE} ↦ (i1, i2, i5, i4)",
    ),
}


@pytest.mark.parametrize("name", TABLE_ONE)
def test_the_mdh_papers_operators_print_in_its_notation(name):
    operator, shapes, output, homomorphism, inputs = TABLE_ONE[name]
    stage = only_stage(lambda _, *operands: operator(*operands), *shapes)
    assert stage.mdh == f"out_view(gv: {output}) ∘ md_hom({homomorphism}) ∘ inp_view({inputs})"


@pytest.mark.parametrize(
    ("form", "graph"),
    [
        ("all-reduce", lambda _, x: R.sum(x)),
        ("x-reduce", lambda _, x: R.sum(x, [2, 3])),
        ("x-reduce", lambda _, x: R.sum(x, [1, 3])),
        ("y-reduce", lambda _, x: R.sum(x, [0, 2])),
        ("y-reduce", lambda _, x: R.sum(R.permute_dims(x, [0, 1, 3, 2]), 3)),
        ("window", lambda _, x: R.nn.max_pool2d(x, 2, 2)),
        ("transpose", lambda _, x: R.permute_dims(x, [0, 1, 3, 2])),
        ("element-wise", lambda _, x: R.permute_dims(R.permute_dims(x))),
        ("contraction", lambda _, x: R.matmul(x, R.permute_dims(x, [0, 1, 3, 2]))),
    ],
)
def test_the_form_follows_from_the_composed_views(form, graph):
    assert only_stage(graph, (3, 10, 12, 20)).form == form


def test_a_reshape_splits_an_axis_and_leaves_no_division():
    stage = only_stage(lambda _, x: R.permute_dims(R.reshape(x, (5, 12, 64)), [1, 0, 2]), (5, 768))
    assert "x0: (i1, i2, i3) ↦ (i2, 64*i1 + i3)" in stage.mdh
