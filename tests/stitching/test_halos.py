"""Tiles that compute the lines around their own again, against ONNX Runtime."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest

import apollo_tvm
from apollo_tvm.plan import tiler
from apollo_tvm.plan.halos import halo_tilings
from tests.helpers import assert_close, machine, normal, onnx_text


def with_weights(shape, body, weights):
    model = onnx_text(f"(float[{shape}] x) => (float[] y)", body)
    for name, each in weights.items():
        drawn = normal(*each) * np.prod(each[1:], dtype="float32") ** -0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(drawn.astype("float32"), name))
    return model


def halos(plan):
    return [each for each in plan.kernels if any(rule.startswith("halo") for rule in each.rules)]


@contextmanager
def halos_everywhere(choice):
    """Whatever they cost. `choice` picks the number of lines."""

    def only_one(stages, outputs):
        found = list(halo_tilings(stages, outputs))
        return found and [found[choice % len(found)]]

    with (
        mock.patch.object(tiler, "halo_tilings", only_one),
        mock.patch.object(tiler, "common_tilings", lambda _: ()),
        mock.patch("apollo_tvm.plan.stitching.is_worth_stitching", lambda *_: True),
    ):
        yield


def random_chain(random):
    """The channels and the rank of its image, its nodes, and its filters' shapes."""
    first, rank, lines, weights, x = int(random.choice([3, 8])), int(random.choice([1, 2, 2])), [], {}, "x"
    channels = first
    for n in range(random.integers(2, 5)):
        kind = random.choice(["Conv", "Conv", "depthwise", "depthwise", "MaxPool", "residual"])
        taps, strides = (random.choice(each, rank).tolist() for each in ([1, 2, 3, 3, 5], [1, 1, 2, 3]))
        pads = [int(random.integers(each)) for each in taps * 2]
        dilations = [int(random.choice([1, 2])) if each == 1 else 1 for each in strides]
        window = f"kernel_shape = {taps}, strides = {strides}, pads = {pads}"
        if kind == "MaxPool":
            lines.append(f"r{n} = MaxPool<{window}>({x})")
        elif kind == "residual":
            weights[f"f{n}"] = channels, 1, *[3] * rank
            lines += [
                f"c{n} = Conv<group = {channels}, pads = {[1, 1] * rank}>({x}, f{n}) r{n} = Add(c{n}, {x})"
            ]
        else:
            groups, filters = (
                (channels, channels) if kind == "depthwise" else (1, int(random.choice([5, 16, 24])))
            )
            weights[f"f{n}"], channels = (filters, channels // groups, *taps), filters
            lines += [f"c{n} = Conv<{window}, dilations = {dilations}, group = {groups}>({x}, f{n})"]
            lines += [f"r{n} = Softsign(c{n})"]
        x = f"r{n}"
    return first, rank, " ".join([*lines, f"y = Identity({x})"]), weights


def halos_of_a_right_chain(seed):
    random = np.random.default_rng(seed)
    channels, rank, body, weights = random_chain(random)
    shapes = [
        (int(random.integers(1, 4)), channels, *random.integers(140, 170, rank).tolist()) for _ in range(2)
    ]
    is_open = seed % 2
    shape = ["b", channels, *"hw"[:rank]] if is_open else shapes[0]
    model = with_weights(", ".join(map(str, shape)), body, weights)
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    with halos_everywhere(seed // 2):
        ours = apollo_tvm.compile(model, cache=False, measure=False)
    for x in (normal(*each) for each in shapes[: 1 + is_open]):
        assert_close(ours(x), theirs.run(None, {"x": x}), 1e-4)
    return len(halos(ours.plan))


def test_random_chains_of_windows():
    assert sum(map(halos_of_a_right_chain, range(8))) >= 5


@pytest.mark.parametrize("stride", [1, 2])
def test_a_wide_image_stays_in_the_tile_down_to_its_smallest_size(stride):
    body = f"""a = Conv(x, f) e = Conv(a, g) r = Relu(e)
        d = Conv<group = 96, pads = [1, 1, 1, 1], strides = [{stride}, {stride}]>(r, k) y = Conv(d, p)"""
    shapes = {"f": (16, 3, 1, 1), "g": (96, 16, 1, 1), "k": (96, 1, 3, 3), "p": (32, 96, 1, 1)}
    model = with_weights("b, 3, h, w", body, shapes)
    with machine(l3_bytes=1 << 20):  # so that the halo pays with AVX2's slower products too
        ours = apollo_tvm.compile(model, measure=False)
    (block,) = halos(ours.plan)
    assert "contraction window" in " ".join(stage.form for stage in block.stages)
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    for x in (normal(*shape) for shape in [(1, 3, 1, 1), (2, 3, 2, 7), (3, 3, 37, 5), (1, 3, 64, 130)]):
        assert_close(ours(x), theirs.run(None, {"x": x}), 1e-4)
