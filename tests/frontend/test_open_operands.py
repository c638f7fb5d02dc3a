"""Relax's operators where every length is a size of its own, so that TVM can compare none."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from tests.helpers import assert_close, normal, relax_module, through_pipeline


def positions(x):
    return R.zeros_like(x, "int64")


def part(number, cuts):
    return lambda x: R.exp(relax.TupleGetItem(R.split(x, cuts), number))


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def attended(q, k, v, bias=0):
    weights = np.exp(np.einsum("bshd,bthd->bhst", q, k) / 2 + bias)
    return np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)


# The graph, NumPy's answer, the shapes with a letter for each open length, and lengths that do not fit.
TIED = {
    "layer_norm": (
        lambda x, g: R.nn.layer_norm(x, g, g, -1),
        lambda x, g: standardized(x) * g + g,
        "2a b",
        "32",
    ),
    "einsum": (lambda x, y: R.einsum([x, y], "ij,jk"), np.matmul, "2a b2", "32"),
    "attention": (R.nn.attention, attended, "1224 1a24 1b24", "32"),
    "bias": (lambda q, z: R.nn.attention(q, q, q, z), lambda q, z: attended(q, q, q, z), "a524 b255", "32"),
    "stack": (lambda *xs: R.stack(xs), lambda *xs: np.stack(xs), "a b", "32"),
    "gather_elements": (
        lambda x, i: R.gather_elements(x, positions(i), 1),
        lambda x, _: x[:, :1],
        "a3 b1",
        "23",
    ),
    "match_cast": (None, np.add, "a b", "32"),
    "argmax": (lambda x: R.argmax(x, 1), lambda x: x.argmax(1), "2a", "0"),
    "reflect": (lambda x: R.nn.pad(x, [4, 5], "reflect"), lambda x: np.pad(x, (4, 5), "reflect"), "a", "0"),
    "circular": (lambda x: R.nn.pad(x, [4, 5], "circular"), lambda x: np.pad(x, (4, 5), "wrap"), "a", "0"),
    "split_at": (part(1, [2, 5]), lambda x: np.exp(x[2:5]), "a", None),
    "split_into": (part(3, 4), lambda x: x[3:], "a", None),
}


@pytest.mark.parametrize("name", TIED)
def test_an_operator_is_right_or_refuses_the_sizes(name):
    graph, expected, shapes, unfit = TIED[name]
    open_shapes = [[int(n) if n.isdigit() else tirx.Var(n, "int64") for n in each] for each in shapes.split()]
    main = through_pipeline(
        relax_module(
            lambda b, *xs: graph(*xs) if graph else xs[0] + b.match_cast(xs[1], xs[0].ty), *open_shapes
        )
    )["main"]

    def arrays(lengths):
        given = shapes.translate(str.maketrans("ab"[: len(lengths)], lengths))
        return [normal(*map(int, each), seed=n) for n, each in enumerate(given.split())]

    assert_close(main(*map(tvm.runtime.tensor, arrays("33"))).numpy(), expected(*arrays("33")))
    if unfit:
        with pytest.raises(apollo_tvm.InputError, match="needs"):
            main(*map(tvm.runtime.tensor, arrays(unfit)))


@pytest.mark.parametrize("bounds", [(4, 2, 1), (-8, 99, 1), (9, -9, -2), (-9, -20, -1)])
def test_a_slice_with_bounds_in_tensors_is_pythons(bounds):
    arrays = [normal(5), *(np.array([each]) for each in bounds)]
    model = apollo_tvm.compile(relax_module(lambda _, *xs: R.dynamic_strided_slice(*xs), *arrays))
    assert_close(model(*arrays), arrays[0][slice(*bounds)])


def test_operators_that_tvm_has_only_for_fixed_lengths_are_named():
    module = relax_module(
        lambda _, x: R.slice_scatter(R.nn.prelu(x, x, 0), R.ones((3,), "float32"), 2, 5, 1), [N]
    )
    with pytest.raises(
        apollo_tvm.ModelError, match="no code for nn.prelu .*, slice_scatter .* at open sizes"
    ):
        apollo_tvm.compile(module)


def with_callee(body, own_shapes, main, shapes):
    def variables(shapes):
        return [relax.Var("x", relax.TensorType(shape, "float32")) for shape in shapes]

    builder = relax.BlockBuilder()
    with builder.function("callee", parameters := variables(own_shapes), private=True):
        callee = builder.emit_func_output(builder.emit(body(*parameters)))
    with builder.function("main", parameters := variables(shapes)):
        builder.emit_func_output(builder.emit(main(builder, callee, *parameters)))
    return apollo_tvm.compile(builder.get())


K, M, N = (tirx.Var(name, "int64") for name in "kmn")


@pytest.mark.parametrize("length", [10, N])
def test_each_call_of_a_function_has_its_callers_sizes(length):
    model = with_callee(
        lambda x: R.strided_slice(x, [0], [0], [8]), [[K]], lambda _, f, x: f(x) + f(R.exp(x)), [[length]]
    )
    x = normal(10)
    assert_close(model(x), (x + np.exp(x))[:8])
    assert len(model.plan.kernels) == 1


def test_an_inlined_function_still_checks_its_parameters():
    model = with_callee(R.multiply, [[K], [K]], lambda _, f, x, y: f(x, y), [[M], [N]])
    assert_close(model(normal(3), normal(3)), normal(3) ** 2)
    with pytest.raises(apollo_tvm.InputError, match="needs n == m"):
        model(normal(300), normal(2))


def test_a_private_function_may_be_a_value():
    model = with_callee(R.exp, [[4]], lambda builder, f, x: builder.emit(f)(x), [[4]])
    assert_close(model(normal(4)), np.exp(normal(4)))
