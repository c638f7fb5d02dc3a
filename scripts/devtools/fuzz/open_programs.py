"""Random programs that clamp, wrap and broadcast open sizes, in Relax and in ONNX, beside NumPy."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from devtools.fuzz.findings import RIGHT, UNTESTED, WRONG, Failure
from devtools.fuzz.programs import Program, grown

_FAR = 2**63 - 1
_BOUND = "<0|1|2|7|-1|-3|-8|FAR|FAR|-FAR|size(0,-6)|size(1,0)|size(1,-4)>"
_TEMPLATES = [
    *[f"= cut(<x>, <d>, {_BOUND}, {_BOUND}, <1|1|1|2|3|-1|-2>)"] * 3,
    f"= cut(<x>, <d>, {_BOUND}, FAR, 1)",
    f"= cut(<x>, <d>, 0, {_BOUND}, 1)",
    *["= <add|multiply|maximum>(<x>, <y>)"] * 5,
    "= <tanh|transpose>(<x>)",
    "= <softmax|total>(<x>, <d>)",
    "= concat(<x>, <y>, <d>)",
    "= matmul(<x>, <y>)",
    "= matmul(<x>, transpose(<y>))",
]
ENTRIES = ("pipeline", "compile", "onnx")


@dataclass(frozen=True)
class OpenCase:
    program: Program
    entry: str
    seed: int

    @staticmethod
    def drawn(seed: int, entries: Sequence[str] = ENTRIES) -> OpenCase:
        draw = random.Random(seed)
        shapes: list[list[Any]] = [
            [*draw.choices(["a", "b", 3, "m", "n"], k=draw.randint(1, 2)), last]
            for last in ("n", "m", draw.choice("nmk"))
        ]
        lengths = (draw.choice([2, 3, 3, 5, 8, 12, 19]) for _ in range(6))
        sizes = [{name: draw.choice([1, n, n, n]) for name in "abnmk"} for n in lengths]
        case = OpenCase(Program(shapes, sizes), draw.choice(entries), seed)

        def runs(program: Program) -> bool:
            results = [each for each in replace(case, program=program)._expected() if each is not None]
            return len(results) >= 2 and any(each[-1].size for each in results)

        return replace(case, program=grown(draw, case.program, _TEMPLATES, runs))

    def attempt(self) -> str | Failure:
        """Sizes that NumPy refuses must be refused."""
        if self.entry != "onnx":
            try:
                _in_relax(self.program)
            except ValueError:  # Relax itself refuses the program, before we see it
                return UNTESTED
        try:
            run = self._compiled()
            for inputs, want in zip(self._inputs(), self._expected(), strict=True):
                if fault := _fault(run, inputs, want):
                    return Failure(WRONG, f"at {[x.shape for x in inputs]}: {fault}")
        except Exception as error:  # any exception is a finding
            return Failure.of(error) if any(each is not None for each in self._expected()) else RIGHT
        return RIGHT

    def smaller(self) -> Iterator[OpenCase]:
        return (replace(self, program=program) for program in self.program.smaller())

    def _inputs(self) -> list[list[np.ndarray]]:
        generator = np.random.default_rng(self.seed)
        return [
            [generator.standard_normal(shape, np.float32) for shape in each] for each in self.program.calls()
        ]

    def _expected(self) -> list[list[np.ndarray] | None]:
        return [self._by_numpy(self.program, inputs) for inputs in self._inputs()]

    def _by_numpy(self, program: Program, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        def cut(x: np.ndarray, axis: int, start: int, end: int, step: int) -> np.ndarray:
            start = max(start, -x.shape[axis]) if self.entry == "onnx" else start
            return np.take(x, range(x.shape[axis])[start:end:step], axis)

        def softmax(x: np.ndarray, axis: int) -> np.ndarray:
            weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
            return weights / weights.sum(axis, keepdims=True)

        names = {name: getattr(np, name) for name in ("add", "multiply", "maximum", "tanh", "matmul")} | {
            "FAR": _FAR,
            "size": lambda number, offset: inputs[number].shape[-1] + offset,
            "cut": cut,
            "softmax": softmax,
            "transpose": lambda x: x.mT,
            "total": lambda x, axis: x.sum(axis, keepdims=True),
            "concat": lambda x, y, axis: np.concatenate([x, y], axis),
        }
        try:
            return program.function(names)(*(x.astype(float) for x in inputs))
        except (ValueError, IndexError):
            return None

    def _compiled(self) -> Callable[..., Any]:
        if self.entry == "onnx":
            return apollo_tvm.compile(_in_onnx(self.program), cache=False)
        module = _in_relax(self.program)
        if self.entry == "compile":
            return apollo_tvm.compile(module, cache=False)
        built = tvm.compile(module, "llvm", relax_pipeline=apollo_tvm.pipeline())
        main = relax.VirtualMachine(built, tvm.cpu())["main"]
        return lambda *inputs: tuple(y.numpy() for y in main(*map(tvm.runtime.tensor, inputs)))

    def __str__(self) -> str:
        return f"# {self.entry}\n{self.program}"


def _fault(run: Callable[..., Any], inputs: Sequence[np.ndarray], want: Any) -> str | None:
    try:
        results = run(*inputs)
    except apollo_tvm.InputError as error:
        return None if want is None else str(error)
    got = results if isinstance(results, tuple) else [results]
    for ours, theirs in zip(got, want or (), strict=want is not None):
        if ours.shape != theirs.shape or not np.allclose(
            ours, theirs, 1e-3, 1e-4 * np.abs(theirs).max(initial=1)
        ):
            return f"a result of shape {ours.shape} differs from NumPy's, of shape {theirs.shape}"
    return None


def _swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _in_relax(program: Program) -> tvm.IRModule:
    sizes = {name: tirx.Var(name, "int64") for name in program.sizes[0]}
    shapes = [[sizes.get(str(n), n) for n in shape] for shape in program.shapes]
    inputs = [relax.Var(f"x{n}", relax.TensorType(shape, "float32")) for n, shape in enumerate(shapes)]
    builder = relax.BlockBuilder()
    operators = {name: getattr(R, name) for name in ("add", "multiply", "maximum", "tanh", "matmul")} | {
        "cut": lambda x, axis, start, end, step: R.strided_slice(
            x, [axis % x.ty.ndim], [start], [end], [step]
        ),
        "softmax": R.nn.softmax,
        "transpose": lambda x: R.permute_dims(x, _swapped(x.ty.ndim)),
        "total": lambda x, axis: R.sum(x, [axis], keepdims=True),
        "concat": lambda x, y, axis: R.concat([x, y], axis),
    }
    names: dict[str, Any] = {name: lambda *a, f=f: builder.emit(f(*a)) for name, f in operators.items()}
    names |= {"FAR": _FAR, "size": lambda number, offset: shapes[number][-1] + offset}
    with builder.function("main", inputs):
        with builder.dataflow():
            output = builder.emit_output(relax.Tuple(program.function(names)(*inputs)))
        builder.emit_func_output(output)
    return builder.get()


def _in_onnx(program: Program) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []
    ranks = {f"x{n}": len(shape) for n, shape in enumerate(program.shapes)}

    def node(operator: str, *operands: str | int, **attrs: Any) -> str:
        inputs = [
            x if isinstance(x, str) else node("Constant", value=numpy_helper.from_array(np.array([x])))
            for x in operands
        ]
        nodes.append(helper.make_node(operator, inputs, [name := f"t{len(nodes)}"], **attrs))
        ranks[name] = max((ranks[each] for each in inputs if operator != "Shape"), default=1)
        return name

    names = {
        "FAR": _FAR,
        "size": lambda number, offset: node("Add", node("Shape", f"x{number}", start=-1), offset),
        "cut": lambda x, axis, start, end, step: node("Slice", x, start, end, axis, step),
        "softmax": lambda x, axis: node("Softmax", x, axis=axis),
        "transpose": lambda x: node("Transpose", x, perm=_swapped(ranks[x])),
        "total": partial(node, "ReduceSum"),
        "concat": lambda x, y, axis: node("Concat", x, y, axis=axis),
    } | {
        name: partial(node, operator)
        for name, operator in {
            "add": "Add",
            "multiply": "Mul",
            "maximum": "Max",
            "tanh": "Tanh",
            "matmul": "MatMul",
        }.items()
    }
    results = program.function(names)(*list(ranks))
    inputs = [helper.make_tensor_value_info(f"x{n}", 1, shape) for n, shape in enumerate(program.shapes)]
    outputs = [onnx.ValueInfoProto(name=node("Identity", name)) for name in results]
    graph = helper.make_graph(nodes, "program", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
