"""Ordinary graphs that no benchmark lists, each in ONNX's text form. They show where speed falls off."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx

_TYPES = {
    "f16": "float16", "f32": "float32", "f64": "float64", "i8": "int8", "u8": "uint8", "i32": "int32",
    "i64": "int64", "bool": "bool",
}  # fmt: skip
_INDICES = 100  # integers lie below this, so that they can index any axis here


@dataclass(frozen=True)
class Row:
    """A tensor is `x:f16:8x64`, or `x:8x64` for float32. Capitals are weights, and results start with y."""

    name: str
    body: str
    tensors: str
    positive: bool = False

    def made(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["" : 21]> g () => () {{ {self.body} }}'
        )
        graph, inputs, random = model.graph, {}, np.random.default_rng(0)
        for name, *kind, shape in (tensor.split(":") for tensor in self.tensors.split()):
            array = self._array(_TYPES[kind[0] if kind else "f32"], list(map(int, shape.split("x"))), random)
            if name.isupper():
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            else:
                inputs[name] = array
                element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
        results = (name for node in graph.node for name in node.output if name.startswith("y"))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True), inputs

    def _array(self, dtype: str, shape: list[int], random: np.random.Generator) -> np.ndarray:
        if "float" in dtype:
            return (random.uniform(0.05, 0.95, shape) if self.positive else random.normal(size=shape)).astype(
                dtype
            )
        if shape == [_INDICES, 1]:  # distinct, since ONNX Runtime's threads race on a repeated row
            return random.permutation(_INDICES).reshape(shape).astype(dtype)
        return random.integers(dtype != "bool", 2 if dtype == "bool" else _INDICES, shape).astype(dtype)


def _ints(name: str, *values: int) -> str:
    return f"{name} = Constant <value_ints = {list(values)}> ()\n"


def _functions() -> Iterator[Row]:
    for (
        op
    ) in "Exp Erf Tanh Sigmoid Sin Cos Tan Atan Sinh Cosh Asinh Softplus Elu Mish HardSwish Round".split():
        yield Row(op.lower(), f"y = {op}(x)", "x:256x1024")
    for op in "Log Sqrt Reciprocal Asin Acos Atanh".split():
        yield Row(op.lower(), f"y = {op}(x)", "x:256x1024", positive=True)
    yield Row("acosh", "r = Reciprocal(x) y = Acosh(r)", "x:256x1024", positive=True)
    yield Row("pow", "y = Pow(x, e)", "x:256x1024 e:256x1024", positive=True)
    yield Row("pow 0.5", "e = Constant <value_float = 0.5> () y = Pow(x, e)", "x:256x1024", positive=True)
    yield Row("fmod", "y = Mod <fmod = 1> (x, d)", "x:256x1024 d:256x1024", positive=True)


def _types() -> Iterator[Row]:
    for kind in ("f16", "f64", "i8", "u8", "i32", "i64"):
        yield Row(f"add {kind}", "y = Add(a, b)", f"a:{kind}:512x1024 b:{kind}:512x1024")
    for op in ("Exp", "Tanh", "Sigmoid", "Sin", "Softmax"):
        yield Row(f"{op.lower()} f64", f"y = {op}(x)", "x:f64:256x1024")
    yield Row("log f64", "y = Log(x)", "x:f64:256x1024", positive=True)
    for kind in ("i32", "i64"):
        yield Row(f"divide {kind}", "y = Div(a, b)", f"a:{kind}:256x1024 b:{kind}:256x1024")
        yield Row(f"sum {kind}", _ints("n", 1) + "y = ReduceSum(x, n)", f"x:{kind}:512x1024")
    yield Row("max u8", _ints("n", 1) + "y = ReduceMax(x, n)", "x:u8:1024x1024")
    yield Row("cast u8", "y = Cast <to = 1> (x)", "x:u8:512x1024")
    yield Row("compare", "a = Less(x, z) y = And(a, m)", "x:512x1024 z:512x1024 m:bool:512x1024")
    yield Row("where", "y = Where(m, a, b)", "m:bool:512x1024 a:512x1024 b:512x1024")
    yield Row("transpose u8", "y = Transpose(x)", "x:u8:1024x1024")
    yield Row("transpose f64", "y = Transpose(x)", "x:f64:500x700")


def _matmuls() -> Iterator[Row]:
    shapes = [
        (1, 2048, 2048), (4, 1024, 4096), (4096, 256, 1), (8192, 64, 3), (8192, 16, 16), (16, 8192, 16),
        (2048, 4, 512), (197, 389, 771),
    ]  # fmt: skip
    for m, k, n in shapes:
        yield Row(f"matmul {m}x{k}x{n}", "y = MatMul(a, b)", f"a:{m}x{k} b:{k}x{n}")
        yield Row(f"weights {m}x{k}x{n}", "y = MatMul(a, W)", f"a:{m}x{k} W:{k}x{n}")
    for kind in ("f16", "f64", "i32"):
        yield Row(f"matmul {kind}", "y = MatMul(a, b)", f"a:{kind}:256x256 b:{kind}:256x256")
    yield Row("weights f64", "y = MatMul(a, W)", "a:f64:128x512 W:f64:512x512")
    yield Row("matmul of transposes", "y = Gemm <transA = 1, transB = 1> (a, b)", "a:300x400 b:500x300")
    yield Row("many small matmuls", "y = MatMul(a, b)", "a:4096x4x4 b:4096x4x4")
    yield Row("many 17x17 matmuls", "y = MatMul(a, b)", "a:512x17x17 b:512x17x17")


def _convolutions() -> Iterator[Row]:
    for name, attributes, image, filters in [
        ("1x1", "group = 1", "1x128x28x28", "256x128x1x1"),
        ("3x3", "pads = [1,1,1,1]", "1x64x40x40", "64x64x3x3"),
        ("3x3 stride 2", "pads = [1,1,1,1], strides = [2,2]", "1x64x56x56", "128x64x3x3"),
        ("stem", "pads = [3,3,3,3], strides = [2,2]", "1x3x160x160", "32x3x7x7"),
        ("to 3 channels", "pads = [1,1,1,1]", "1x32x96x96", "3x32x3x3"),
        ("5x5", "pads = [2,2,2,2]", "2x16x32x32", "32x16x5x5"),
        ("dilated", "pads = [2,2,2,2], dilations = [2,2]", "1x64x33x33", "64x64x3x3"),
        ("grouped", "pads = [1,1,1,1], group = 8", "1x128x28x28", "128x16x3x3"),
        ("groups of 4", "pads = [1,1,1,1], group = 32", "1x128x28x28", "128x4x3x3"),
        ("depthwise", "pads = [1,1,1,1], group = 96", "1x96x56x56", "96x1x3x3"),
        ("depthwise stride 2", "pads = [1,1,1,1], strides = [2,2], group = 96", "1x96x56x56", "96x1x3x3"),
        ("depthwise 7x7", "pads = [3,3,3,3], group = 192", "1x192x28x28", "192x1x7x7"),
        ("depthwise small", "pads = [2,2,2,2], group = 480", "1x480x14x14", "480x1x5x5"),
        ("depthwise dilated", "pads = [2,2,2,2], dilations = [2,2], group = 128", "1x128x33x33", "128x1x3x3"),
        ("1-d", "pads = [3,3]", "1x64x1000", "64x64x7"),
        ("1-d dilated", "pads = [5,5], dilations = [5]", "1x32x4000", "32x32x3"),
        ("1-d depthwise", "pads = [15,15], group = 256", "1x256x500", "256x1x31"),
        ("3-d", "pads = [1,1,1,1,1,1]", "1x16x12x24x24", "32x16x3x3x3"),
    ]:
        yield Row(f"conv {name}", f"y = Conv <{attributes}> (x, W)", f"x:{image} W:{filters}")
    for name, attributes, image, filters in [
        ("2x2", "strides = [2,2]", "1x128x28x28", "128x64x2x2"),
        ("4x4", "strides = [2,2], pads = [1,1,1,1]", "1x64x32x32", "64x32x4x4"),
        ("3x3", "strides = [2,2], pads = [1,1,1,1], output_padding = [1,1]", "1x64x32x32", "64x32x3x3"),
        ("1-d", "strides = [8], pads = [4,4]", "1x128x200", "128x64x16"),
    ]:
        yield Row(f"transposed {name}", f"y = ConvTranspose <{attributes}> (x, W)", f"x:{image} W:{filters}")
    yield Row(
        "inverted residual",
        "a = Conv(x, U) b = Relu(a) c = Conv <pads = [1,1,1,1], group = 144> (b, D) d = Relu(c) "
        "e = Conv(d, P) y = Add(e, x)",
        "x:1x24x56x56 U:144x24x1x1 D:144x1x3x3 P:24x144x1x1",
    )


def _reductions() -> Iterator[Row]:
    pool = "kernel_shape = [3,3], pads = [1,1,1,1]"
    yield Row("max pool", f"y = MaxPool <{pool}, strides = [2,2]> (x)", "x:1x64x112x112")
    yield Row("average pool", f"y = AveragePool <{pool}> (x)", "x:1x64x56x56")
    yield Row("global pool", "y = GlobalAveragePool(x)", "x:8x1024x7x7")
    yield Row("sum of 3", _ints("n", 1) + "y = ReduceSum(x, n)", "x:100000x3")
    yield Row("sum into 3", _ints("n", 0) + "y = ReduceSum(x, n)", "x:100000x3")
    yield Row("softmax of 10", "y = Softmax(x)", "x:20000x10")
    yield Row("softmax of channels", "y = Softmax <axis = 1> (x)", "x:1x21x128x128")
    yield Row("softmax of one row", "y = Softmax(x)", "x:1x50257")
    yield Row("argmax", "y = ArgMax <axis = 1> (x)", "x:64x10000")
    yield Row("argmax of channels", "y = ArgMax <axis = 1> (x)", "x:1x21x128x128")
    yield Row("instance norm", "y = InstanceNormalization(x, G, B)", "x:2x32x64x64 G:32 B:32")
    yield Row("cumulative sum", "n = Constant <value_int = 1> () y = CumSum(x, n)", "x:256x1024")
    yield Row("cumulative sum down", "n = Constant <value_int = 0> () y = CumSum(x, n)", "x:256x1024")
    for k, shape in [(5, "64x1000"), (50, "1x50257"), (2, "4096x8"), (1000, "16x1000")]:
        yield Row(f"top {k} of {shape}", _ints("k", k) + "y, y2 = TopK(x, k)", f"x:{shape}")


def _movements() -> Iterator[Row]:
    yield Row("to channels last", "y = Transpose <perm = [0,2,3,1]> (x)", "x:1x3x320x320")
    yield Row("to channels first", "y = Transpose <perm = [0,3,1,2]> (x)", "x:1x320x320x3")
    yield Row("pixel shuffle", 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', "x:1x64x64x64")
    yield Row("concat", "y = Concat <axis = 1> (a, b, c)", "a:512x300 b:512x7 c:512x400")
    yield Row("split", "y, y2, y3 = Split <axis = 1, num_outputs = 3> (x)", "x:512x768")
    yield Row(
        "reflect", _ints("p", 0, 0, 3, 3, 0, 0, 3, 3) + 'y = Pad <mode = "reflect"> (x, p)', "x:1x32x96x96"
    )
    yield Row("tile", _ints("n", 4, 3) + "y = Tile(x, n)", "x:128x257")
    yield Row("gather rows", "y = Gather(x, i)", "x:1000x384 i:i64:1024")
    yield Row("gather columns", "y = Gather <axis = 1> (x, i)", "x:512x1000 i:i64:300")
    yield Row("gather elements", "y = GatherElements <axis = 1> (x, i)", "x:512x500 i:i64:512x300")
    add = 'reduction = "add"'
    yield Row("scatter rows", f"y = ScatterND <{add}> (x, i, u)", "x:1000x2048 i:i64:100x1 u:100x2048")
    yield Row(
        "scatter elements",
        f"y = ScatterElements <axis = 1, {add}> (x, i, u)",
        "x:512x500 i:i64:512x64 u:512x64",
    )
    yield Row(
        "overwrite elements", "y = ScatterElements <axis = 1> (x, i, u)", "x:512x500 i:i64:512x1 u:512x1"
    )
    for mode, side in [("nearest", 128), ("linear", 128), ("linear", 45), ("cubic", 100)]:
        body = _ints("s", 1, 16, side, side) + f'y = Resize <mode = "{mode}"> (x, , , s)'
        yield Row(f"resize {mode} to {side}", body, "x:1x16x64x64")


def _tiny() -> Iterator[Row]:
    yield Row("tiny add", "y = Add(a, b)", "a:8 b:8")
    yield Row("tiny softmax", "y = Softmax(x)", "x:1x10")
    yield Row("tiny network", "a = Gemm(x, U, B) b = Relu(a) y = MatMul(b, V)", "x:1x16 U:16x32 B:32 V:32x4")
    many = range(32)
    yield Row("32 tensors", " ".join(f"y{n} = Neg(x{n})" for n in many), " ".join(f"x{n}:64" for n in many))


ROWS = [
    row
    for kind in (_functions, _types, _matmuls, _convolutions, _reductions, _movements, _tiny)
    for row in kind()
]
