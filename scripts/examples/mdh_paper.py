"""The case studies of the MDH paper (Rasch, TOPLAS 2024), each checked against NumPy.

The sizes are small.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows
from tvm import relax, tirx

import apollo_tvm
from apollo_tvm import Combine, md_hom

Function = Callable[..., Any]
BINS = 8
JOIN, SUM = ("++",), ("+",)


def product(combine: tuple[str, ...], left: Function, right: Function, out: Function) -> Function:
    return md_hom(operator.mul, combine, [left, right], out)


def jacobi(rank: int) -> tuple[Function, Function]:
    """The mean of a point and of its neighbours along each axis."""
    moves = [np.zeros(rank, int), *np.eye(rank, dtype=int), *-np.eye(rank, dtype=int)]
    views = [lambda *i, move=move: [n + 1 + int(m) for n, m in zip(i, move, strict=True)] for move in moves]

    def reference(x: np.ndarray) -> Any:
        return np.mean([np.roll(x, -move, range(rank)) for move in moves], 0)[(slice(1, -1),) * rank]

    return md_hom(lambda *near: sum(near) / len(near), JOIN * rank, [views], lambda *i: i), reference


def in_its_bin(point: tuple[Any, ...], x: Any) -> Any:
    return tirx.Select(tirx.floor(x * BINS).astype("int64") == point[1], 1.0, 0.0)


# For each: the operator, its reference, and the shapes of its inputs.
STUDIES: dict[str, tuple[Function, Function, list[tuple[int, ...]]]] = {
    "Dot": (product(SUM, lambda k: k, lambda k: k, lambda k: ()), np.dot, [(999,), (999,)]),
    "MatVec": (
        product(JOIN + SUM, lambda i, k: (i, k), lambda i, k: k, lambda i, k: i),
        np.matmul,
        [(37, 50), (50,)],
    ),
    "MatMul": (
        product(JOIN * 2 + SUM, lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)),
        np.matmul,
        [(10, 64), (64, 50)],
    ),
    "MatMulT": (
        product(JOIN * 2 + SUM, lambda i, j, k: (k, i), lambda i, j, k: (j, k), lambda i, j, k: (j, i)),
        lambda a, b: b @ a,
        [(64, 10), (50, 64)],
    ),
    "bMatMul": (
        product(
            JOIN * 3 + SUM,
            lambda b, i, j, k: (b, i, k),
            lambda b, i, j, k: (b, k, j),
            lambda b, i, j, k: (b, i, j),
        ),
        np.matmul,
        [(3, 10, 64), (3, 64, 20)],
    ),
    "Jacobi1D": (*jacobi(1), [(100,)]),
    "Jacobi3D": (*jacobi(3), [(9, 10, 21)]),
    "Conv2D": (
        product(
            JOIN * 2 + SUM * 2,
            lambda p, q, r, s: (p + r, q + s),
            lambda p, q, r, s: (r, s),
            lambda p, q, r, s: (p, q),
        ),
        lambda image, taps: np.einsum("pqrs,rs->pq", windows(image, taps.shape), taps),
        [(20, 30), (5, 5)],
    ),
    "MCC": (  # a convolution of many channels, with a stride of 2
        product(
            JOIN * 4 + SUM * 3,
            lambda n, p, q, k, r, s, c: (n, 2 * p + r, 2 * q + s, c),
            lambda n, p, q, k, r, s, c: (k, r, s, c),
            lambda n, p, q, k, r, s, c: (n, p, q, k),
        ),
        lambda x, w: np.einsum("npqcrs,krsc->npqk", windows(x, (3, 3), (1, 2))[:, ::2, ::2], w),
        [(2, 11, 12, 5), (16, 3, 3, 5)],
    ),
    "MCC_Capsule": (  # the same, where each element is a matrix
        product(
            JOIN * 6 + SUM * 4,
            lambda n, p, q, k, i, j, r, s, c, m: (n, p + r, q + s, c, i, m),
            lambda n, p, q, k, i, j, r, s, c, m: (k, r, s, c, m, j),
            lambda n, p, q, k, i, j, r, s, c, m: (n, p, q, k, i, j),
        ),
        lambda x, w: np.einsum("npqcimrs,krscmj->npqkij", windows(x, (3, 3), (1, 2)), w),
        [(1, 6, 6, 3, 4, 4), (4, 3, 3, 3, 4, 4)],
    ),
    "CCSD(T)": (
        product(
            JOIN * 6 + SUM,
            lambda a, b, c, d, e, f, g: (g, d, a, b),
            lambda a, b, c, d, e, f, g: (e, f, g, c),
            lambda a, b, c, d, e, f, g: (a, b, c, d, e, f),
        ),
        lambda x, y: np.einsum("gdab,efgc->abcdef", x, y),
        [(6, 3, 4, 2), (3, 8, 6, 2)],
    ),
    "Histo": (
        md_hom(in_its_bin, SUM + JOIN, [lambda e, b: e], lambda e, b: b, [None, BINS], indices=True),
        lambda x: np.histogram(x, BINS, (0, 1))[0],
        [(500,)],
    ),
    "map": (md_hom(tirx.sqrt, JOIN, [lambda i: i], lambda i: i), np.sqrt, [(99,)]),
    "reduce(+, max)": (
        md_hom(lambda x: (x, x), [("+", "max")], [lambda i: i], [lambda i: (), lambda i: ()]),
        lambda x: np.array([x.sum(), x.max()]),
        [(500,)],
    ),
    "MBBS": (
        md_hom(lambda x: x, (Combine.SUM.prefix, "+"), [lambda i, j: (i, j)], lambda i, j: i),
        lambda x: x.sum(1).cumsum(),
        [(90, 20)],
    ),
    "PRL": (  # for each new record, the most similar known one
        md_hom(
            lambda at, new, known: (-tirx.abs(new - known), at[1]),
            ("++", Combine(Combine.ARGMAX.merge, Combine.ARGMAX.identity, lambda _, place: place)),
            [lambda i, j: i, lambda i, j: j],
            lambda i, j: i,
            indices=True,
        ),
        lambda new, known: abs(new[:, None] - known).argmin(1),
        [(30,), (60,)],
    ),
    "strided output": (  # each element, and then its mean with the next
        md_hom(
            lambda x, y: (x, (x + y) / 2),
            JOIN,
            [[lambda i: i, lambda i: i + 1]],
            [[lambda i: 2 * i, lambda i: 2 * i + 1]],
        ),
        lambda x: np.interp(np.arange(2 * len(x) - 2) / 2, np.arange(len(x)), x),
        [(50,)],
    ),
}

for title, (definition, reference, shapes) in STUDIES.items():
    inputs = [relax.Var(f"x{n}", relax.TensorType(shape, "float32")) for n, shape in enumerate(shapes)]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit_te(definition, *inputs))
    model = apollo_tvm.compile(builder.get())
    arrays = [np.random.default_rng(shape).random(shape, np.float32) for shape in shapes]
    np.testing.assert_allclose(model(*arrays), reference(*(x.astype(float) for x in arrays)), rtol=1e-5)
    print(f"{title:<15}", ", ".join(kernel.form for kernel in model.plan.kernels))
