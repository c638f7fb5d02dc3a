"""Each partition pass runs alone, and leaves a module that stock TVM runs."""

import numpy as np
import pytest
from tvm import relax, te, tirx
from tvm.relax import op as R

import relay_passes as P
from relay_passes.bindings import op_name
from relay_passes.classify import KIND
from tests.helpers import assert_close, normal, relax_module, run_relax, run_stock


def operators(module):
    return [
        op_name(b.value) for block in module["main"].body.blocks for b in block.bindings if op_name(b.value)
    ]


@pytest.mark.parametrize("name", [name for name in P.__all__ if name != "Backend"])
def test_a_pass_alone_keeps_the_result(name):
    x = normal(5, 12)
    module = relax_module(lambda _, x: R.nn.log_softmax(R.exp(x) + relax.const(normal(12))), x)
    needs_tir = name in ("Classify", "ExtractSubgraphs", "Aggregate")
    after = getattr(P, name)()(P.Legalize()(module) if needs_tir else module)
    assert relax.analysis.check_well_formed(after)
    assert_close(run_stock(relax.transform.FuseTIR()(after), x), run_stock(module, x))


def test_simplify_folds_shares_and_drops():
    def graph(builder, x):
        builder.emit(R.tanh(x))
        weight = R.permute_dims(R.nn.relu(relax.const(normal(4, 3))))
        return R.matmul(R.exp(x) + R.exp(R.astype(R.reshape(x, (2, 3)), "float32")), weight)

    assert operators(P.Simplify()(relax_module(graph, (2, 3)))) == ["exp", "add", "matmul"]


def test_simplify_leaves_an_enormous_constant_unfolded():
    module = relax_module(lambda _, x: x + R.broadcast_to(relax.const(1.0), (1 << 20, 1 << 20)), (1,))
    assert operators(P.Simplify()(module)) == ["broadcast_to", "add"]


def test_folding_keeps_nan_and_gathers_right():
    table = np.array([[np.nan, -1], [2, -np.inf], [3, 4]], np.float32)
    rows = relax.const(np.array([2, 0, 1]))
    got, plan = run_relax(
        lambda _, x: x + R.nn.relu(R.take(relax.const(table), rows, 0)), np.zeros((3, 2), "f")
    )
    np.testing.assert_array_equal(got, np.maximum(table[[2, 0, 1]], 0))
    assert [operator.op for operator in plan.kernels[0].operators] == ["add"]


def test_log_softmax_opens_into_the_papers_primitives():
    opened = P.Decompose()(relax_module(lambda _, x: R.nn.log_softmax(x), (3, 4)))
    assert operators(opened) == ["max", "subtract", "exp", "sum", "log", "subtract"]


def summed(x):
    k = te.reduce_axis((0, x.shape[0]))
    return te.compute((x.shape[1],), lambda j: te.sum(x[k, j], k))


@pytest.mark.parametrize(
    ("kind", "graph"),
    [
        ("element-wise", lambda b, x: b.emit_te(lambda t: te.compute(t.shape, lambda i, j: t[i, j] * 2), x)),
        (
            "broadcast",
            lambda b, x: b.emit_te(lambda t: te.compute((3, 6, 6), lambda n, i, j: t[i, j] + 1), x),
        ),
        ("transpose", lambda b, x: b.emit_te(lambda t: te.compute(t.shape, lambda i, j: t[j, i]), x)),
        ("reduction", lambda b, x: b.emit_te(summed, x, primfunc_name_hint="matmul")),
        ("view", lambda b, x: R.strided_slice(x, [0], [1], [4])),
        ("matmul", lambda b, x: R.matmul(x, x)),
        ("conv", lambda b, x: R.nn.conv1d(relax.const(normal(1, 2, 9)), relax.const(normal(4, 2, 3)))),
        ("opaque", lambda b, x: R.scatter_elements(x, R.astype(x, "int64"), x)),
    ],
)
def test_kinds_come_from_indices_and_not_from_names(kind, graph):
    module = P.Classify()(P.Legalize()(relax_module(graph, (6, 6))))
    assert kind in [f.attrs[KIND] for f in module.functions.values() if isinstance(f, tirx.PrimFunc)]


def test_extraction_gathers_fusible_operators_around_an_opaque_one():
    def graph(builder, x):
        a = builder.emit(R.exp(x))
        return R.add(builder.emit(R.scatter_elements(a, relax.const([1, 0, 3, 2]), a)), R.tanh(a))

    blocks = P.ExtractSubgraphs()(P.Legalize()(relax_module(graph, (4,))))["main"].body.blocks
    calls = [[b.value.args[0].name_hint for b in block.bindings if op_name(b.value)] for block in blocks]
    assert calls == [["tir_exp"], ["scatter_elements"], ["tir_tanh", "add"]]
    assert [isinstance(block, relax.DataflowBlock) for block in blocks] == [True, False, True]


def test_the_back_end_decides_what_is_fusible():
    module = P.Legalize()(relax_module(lambda _, x: R.exp(x), normal(4, dtype=np.float64)))
    extracted = P.ExtractSubgraphs(P.Backend(dtypes=frozenset(["float32"])))(module)
    assert not any(isinstance(block, relax.DataflowBlock) for block in extracted["main"].body.blocks)
