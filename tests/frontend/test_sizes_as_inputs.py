"""Images whose new size is an input, against ONNX Runtime."""

import numpy as np
import pytest

import apollo_tvm
from tests.helpers import assert_close, normal, onnx_text

onnxruntime = pytest.importorskip("onnxruntime")

IMAGE = normal(2, 1, 5, 6)
IMAGE[0, 0] = np.nan  # it must stay in its sample
SCALES = [{"x": IMAGE, "s": np.array(each, "f")} for each in ([1, 1, 2, 1.5], [1, 1, 0.6, 0.5])]
SIZES = [{"x": IMAGE, "s": np.array(each)} for each in ([2, 1, 7, 9], [2, 1, 2, 3])]
CASES = {
    'Resize<mode = "linear">(x, "", s)': SCALES,
    'Resize<mode = "linear", antialias = 1, axes = [2, 3]>(x, "", "", s)': [
        e | {"s": e["s"][2:]} for e in SIZES
    ],
    'Resize<keep_aspect_ratio_policy = "not_larger", axes = [2, 3]>(x, "", "", s)': [
        {"x": IMAGE, "s": np.array([9, 12])}
    ],
    "AffineGrid(x, s)": [each | {"x": normal(2, 2, 3)} for each in SIZES],
    "Col2Im<strides = [2, 1], pads = [1, 0, 0, 1]>(x, s, b)": [
        {"x": normal(2, 12, 6), "s": np.array(image), "b": np.array(block)}
        for image, block in (([4, 4], [2, 3]), ([6, 2], [2, 2]))
    ],
}


def model_of(call, inputs):
    types = {"float32": "float", "int64": "int64"}
    header = ", ".join(f"{types[x.dtype.name]}{list(x.shape)} {name}" for name, x in inputs.items())
    return onnx_text(f"({header}) => (float[] y)", f"y = {call}")


@pytest.mark.parametrize("call", CASES)
def test_one_compile_serves_each_size(call):
    source = model_of(call, CASES[call][0])
    model, session = apollo_tvm.compile(source), onnxruntime.InferenceSession(source.SerializeToString())
    for inputs in CASES[call]:
        assert_close(model(**inputs), session.run(None, inputs))


def test_a_bad_scale_is_refused():
    model = apollo_tvm.compile(model_of('Resize(x, "", s)', SCALES[0]))
    for scale in (0, -1, np.nan, 1e30):
        with pytest.raises(apollo_tvm.InputError, match="Resize 'y' needs positive scales"):
            model(IMAGE, [1, 1, 1, scale])
