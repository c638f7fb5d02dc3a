"""Fourier transforms against NumPy's in float64, and random numbers against their distributions."""

import numpy as np
import pytest

import apollo_tvm
from tests.helpers import assert_close, normal, onnx_text


def as_complex(x):
    return x[..., 0].astype(float) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def as_pairs(x):
    return np.stack([x.real, x.imag], -1)


@pytest.mark.parametrize(("length", "given"), [(12, 9), (7, 9), (600, 600), (263, 263)])
def test_dft(length, given):
    model = onnx_text(
        f"(float[2, {given}, 3, 2] z, float[2, {given}, 1] x) "
        "=> (float[] f, float[] i, float[] h, float[] r) "
        f"<int64 n = {{{length}}}, int64 axis = {{1}}>",
        "f = DFT(z, n, axis) i = DFT<inverse = 1>(z, n, axis) h = DFT<onesided = 1>(x, n) "
        "r = DFT<inverse = 1, onesided = 1>(z, n, axis)",
    )
    z, x = normal(2, given, 3, 2), normal(2, given, 1)
    want = [as_pairs(each(as_complex(z), length, 1)) for each in (np.fft.fft, np.fft.ifft)]
    want += [as_pairs(np.fft.rfft(as_complex(x), length)), np.fft.irfft(as_complex(z), length, 1)[..., None]]
    compiled = apollo_tvm.compile(model)
    assert_close(compiled(z, x), want, 2e-6)
    assert not compiled.plan.fallbacks


def test_stft_of_an_open_length():
    model = onnx_text("(float[1, n, 1] x, float[20] w) => (float[] y) <int64 s = {5}>", "y = STFT(x, s, w)")
    compiled, window = apollo_tvm.compile(model), np.hanning(20).astype(np.float32)
    for samples in (20, 103):
        frames = np.lib.stride_tricks.sliding_window_view(as_complex(x := normal(1, samples, 1)), 20, 1)[
            :, ::5
        ]
        assert_close(got := compiled(x, window), as_pairs(np.fft.rfft(frames * window)), 2e-6)
        assert not got[:, :, [0, -1], 1].any()
    with pytest.raises(apollo_tvm.InputError, match="at least as long as a frame"):
        compiled(normal(1, 19, 1), window)


def test_noise_is_fresh_and_a_seed_repeats_its_series(tmp_path):
    model = onnx_text(
        "(float[n] x, float[1, 3] p) "
        "=> (float[] a, float[] b, float[] u, float[] s, float[] coin, int32[] pick)",
        "a = RandomNormalLike<mean = 2.0, scale = 3.0>(x) b = RandomNormalLike<mean = 2.0, scale = 3.0>(x) "
        "u = RandomUniformLike<low = -1.0, high = 3.0>(x) s = RandomNormal<shape = [50], seed = 1.0>() "
        "coin = Bernoulli(x) pick = Multinomial<sample_size = 40000>(p)",
    )
    apollo_tvm.compile(model).save(tmp_path / "noise.apollo")
    compiled, shares = apollo_tvm.load(tmp_path / "noise.apollo"), np.array([[0.1, 0.6, 0.3]], np.float32)
    first, again = (compiled(np.full(40000, 0.25, np.float32), np.log(shares)) for _ in range(2))
    a, b, u, seeded, coin, pick = first
    # Each bound is at least eight standard errors.
    assert (
        abs(a.mean() - 2) < 0.15 and abs(a.std() - 3) < 0.1 and abs(np.mean(abs(a - 2) < 3) - 0.6827) < 0.02
    )
    assert max(abs(np.corrcoef(a, other)[0, 1]) for other in (b, again[0], np.roll(a, 1))) < 0.05
    assert u.min() >= -1 and u.max() <= 3 and abs(u.mean() - 1) < 0.05
    assert not np.array_equal(seeded, again[3]) and len(set(seeded)) == 50
    reopened = apollo_tvm.load(tmp_path / "noise.apollo")(np.full(40000, 0.25, np.float32), np.log(shares))
    assert np.array_equal(seeded, reopened[3]) and not np.array_equal(a, reopened[0])
    assert abs(coin.mean() - 0.25) < 0.02
    assert_close(np.bincount(pick[0]) / 40000, shares[0], 0.02)
