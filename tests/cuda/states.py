"""Checks of state on a GPU, for the stand-in and for a real one. Each takes a function that compiles."""

import copy

import numpy as np
import pytest

from apollo_tvm import InputError
from tests.helpers import assert_close, onnx_text
from tests.interface.test_state import GROWING, MERGED, TIES, answers, pieces


def a_cache_grows_up_to_its_capacity_and_is_copied(build):
    model, xs = build(GROWING, state=TIES), pieces([3, 1, 0, 2, 1], batch=2)
    assert not any(plan.fallbacks for plan in model.plans.values())
    state = model.new_state(6)
    assert_close(tuple(map(state, xs[:2])), answers(xs)[:2], 1e-4)
    other = copy.copy(state)
    for each in (state, other):
        assert_close(tuple(map(each, xs[2:4])), answers(xs)[2:4], 1e-4)
    with pytest.raises(InputError, match="needs a larger capacity"):
        state(xs[4])
    assert_close(model.new_state(7, state.tensors())(xs[4]), answers(xs)[4], 1e-4)


def a_flag_chooses_the_plan(build):
    state = build(MERGED, state={"past_*": "present_*"}).new_state()
    calls = ([[1, 2]], False), ([[3]], True), ([[4, 5]], True)
    assert [state(x, [[10, 20]], [flag]).item() for x, flag in calls] == [3, -24, -15]


def a_cache_of_fixed_length_is_written_in_place(build):
    header = "(float[1, 500, 4] cache, float[1, 1, 4] x, int64[1] at, int64[1, 1, 2] places)"
    for write, last in (
        ("TensorScatter<axis = 1>(cache, x, at)", 2008),
        ('ScatterND<reduction = "add">(cache, places, x)', 2020),
    ):
        source = onnx_text(
            f"{header} => (float[] y, float[] next)", f"next = {write}  y = ReduceSum<keepdims = 0>(next)", 24
        )
        model = build(source, state={"cache": "next"}, atomics=True)
        assert max(kernel.bytes_written for kernel in model.plan.kernels) < 100
        state = model.new_state()
        assert [state(np.full((1, 1, 4), at, "f"), [at], [[[0, at]]]) for at in (3, 499, 3)] == [
            12,
            2008,
            last,
        ]


def a_call_that_fails_on_the_virtual_machine_is_taken_back(build):
    source = onnx_text(
        "(float[1, 5, 4] cache, float[1, 1, 4] x, int64[1] at, int64[2] shape) => (float[] y, float[] next)",
        "next = TensorScatter<axis = 1>(cache, x, at)  y = Reshape(next, shape)",
        24,
    )
    state, ones = build(source, state={"cache": "next"}).new_state(), np.ones((1, 1, 4), "f")
    assert state(ones, [0], [4, 5]).sum() == 4
    with pytest.raises(InputError):
        state(ones, [1], [3, 7])
    assert state(ones, [2], [2, 10]).sum() == 8


CHECKS = [
    a_cache_grows_up_to_its_capacity_and_is_copied,
    a_flag_chooses_the_plan,
    a_cache_of_fixed_length_is_written_in_place,
    a_call_that_fails_on_the_virtual_machine_is_taken_back,
]
