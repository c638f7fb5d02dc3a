"""Build small graphs, and compare results with float64."""

import platform
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax

import apollo_tvm
from apollo_tvm.bench.tracing import trace
from apollo_tvm.targets.cpu.hardware import describe
from devtools.fuzz.trial import TINY_CPU

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it names an x86 CPU")


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_close(got, want, tolerance=2e-5):
    """Within `tolerance` of the largest expected magnitude, with NaN and infinities in place."""
    got, want = as_tuple(got), tuple(want) if isinstance(want, list) else as_tuple(want)
    assert [np.shape(x) for x in got] == [np.shape(x) for x in want]
    for actual, expected in zip(got, want, strict=True):
        expected = np.asarray(expected, float)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=0, atol=tolerance * scale)


def onnx_model(function, *arrays):
    """`function(graph, *inputs)` returns one traced value or a list of them."""

    def results(graph, *inputs):
        made = function(graph, *inputs)
        return made if isinstance(made, list) else [made]

    return trace(results, {f"x{n}": array for n, array in enumerate(arrays)})


def onnx_text(signature, body, opset=21):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g {signature} {{ {body} }}'
    )


def relax_module(function, *inputs):
    """`function(builder, *variables)`; an input is an array, a type, or the shape of a float32 tensor."""

    def type_of(x):
        given = (x.shape, x.dtype.name) if isinstance(x, np.ndarray) else (x, "float32")
        return x if isinstance(x, relax.TensorType) else relax.TensorType(*given)

    variables = [relax.Var(f"x{n}", type_of(x)) for n, x in enumerate(inputs)]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        with builder.dataflow():
            result = builder.emit_output(function(builder, *variables))
        builder.emit_func_output(result)
    return builder.get()


def run_relax(function, *arrays, **options):
    model = apollo_tvm.compile(relax_module(function, *arrays), **options)
    return model(*arrays), model.plan


def through_pipeline(module):
    return relax.VirtualMachine(tvm.compile(module, "llvm", relax_pipeline=apollo_tvm.pipeline()), tvm.cpu())


def run_stock(module, *arrays):
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    return main(*map(tvm.runtime.tensor, arrays)).numpy()


@contextmanager
def machine(**changes):
    """Plan for a fixed machine, so that a test of the plan passes on every real one."""
    fixed = {
        "l1_bytes": 32 << 10,
        "l2_bytes": 1 << 20,
        "l3_bytes": 32 << 20,
        "cores": 2,
        "name": "test",
    } | changes

    with mock.patch(
        "apollo_tvm.targets.cpu.target.describe", lambda target: replace(describe(target), **fixed)
    ):
        yield


def tiny_tiles():
    """A machine on which even small graphs are cut into many ragged tiles."""
    return machine(cores=5, **TINY_CPU)


def codes(plan):
    return {boundary.code for kernel in plan.kernels for boundary in kernel.boundaries}
