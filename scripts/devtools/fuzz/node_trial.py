"""One ONNX operator with random attributes, types and open dimensions, beside ONNX Runtime."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import apollo_tvm
from devtools.fuzz.contrib_nodes import CONTRIB_NODES
from devtools.fuzz.findings import REFUSED, RIGHT, UNTESTED, WRONG, Failure
from devtools.fuzz.graphs import Feed
from devtools.fuzz.nodes import NODES, Data, Draw, Given

onnxruntime.set_default_logger_severity(4)
_OPSETS = range(7, 24)
_TYPES = {"float": "float32", "double": "float64"} | {
    name: name for name in "float16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
}
# We give these a meaning at sizes that ONNX Runtime refuses, such as reflecting further than an axis is long.
_LENIENT = frozenset(
    "Pad AveragePool LpPool MaxPool QLinearAveragePool FusedConv EmbedLayerNormalization "
    "SkipLayerNormalization SkipSimplifiedLayerNormalization GroupQueryAttention".split()
)
_TOLERANCE = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-6}


@dataclass(frozen=True)
class NodeCase:
    operator: str
    seed: int

    def __str__(self) -> str:
        return f"{self.operator} {self.seed}"

    def smaller(self) -> Sequence[NodeCase]:
        return ()

    def drawn(self) -> tuple[onnx.ModelProto, list[tuple[Feed, list[np.ndarray] | None]]]:
        """A model, and some inputs with ONNX Runtime's results. It takes the first, and may refuse others."""
        for attempt in itertools.count():
            model, feeds = _draw(self.operator, np.random.default_rng([self.seed, attempt]))
            if (first := by_onnx_runtime(model, feeds[0])) is not None:
                return model, [
                    (feeds[0], first),
                    *((feed, by_onnx_runtime(model, feed)) for feed in feeds[1:]),
                ]
            if attempt > 200:
                raise ValueError(f"ONNX Runtime runs none of the nodes drawn for {self.operator}")
        raise AssertionError

    def attempt(self) -> str | Failure:
        model, runs = self.drawn()
        outline = onnx.printer.to_text(model)[:3000]
        try:
            compiled = apollo_tvm.compile(model, cache=False)
            faults = (_fault(model, compiled, feed, want) for feed, want in runs)
            fault = next(filter(None, faults), None)
        except apollo_tvm.ModelError as refusal:
            return f"{REFUSED}: {refusal}"
        except Exception as error:  # any other is a finding
            return Failure(Failure.of(error).kind, f"{outline}\n{Failure.of(error).detail}")
        return Failure(WRONG, f"{outline}\n{fault}") if fault else RIGHT


@dataclass(frozen=True)
class MalformedCase(NodeCase):
    """One attribute is spoilt. The node must then be refused by name, or give what a reference gives."""

    def attempt(self) -> str | Failure:
        (model, ((feed, _), *_)), random = self.drawn(), np.random.default_rng(self.seed)
        if not (attributes := model.graph.node[0].attribute):
            return UNTESTED
        spoilt, number = attributes[random.integers(len(attributes))], int(random.choice([-9, -1, 0, 2, 9]))
        if spoilt.ints:
            spoilt.ints[:] = [[*spoilt.ints[1:], number], spoilt.ints[1:], [*spoilt.ints, 1]][
                random.integers(3)
            ]
        elif spoilt.type in (spoilt.INT, spoilt.STRING):
            spoilt.CopyFrom(
                helper.make_attribute(spoilt.name, number if spoilt.type == spoilt.INT else "other")
            )
        else:
            spoilt.name += "s"
        outline = onnx.printer.to_text(model)[:3000]
        try:
            compiled = apollo_tvm.compile(model, cache=False)
            fault = _fault(model, compiled, feed, by_onnx_runtime(model, feed))
        except apollo_tvm.ModelError as refusal:
            return (
                REFUSED
                if model.graph.node[0].op_type in str(refusal)
                else Failure("unnamed", f"{outline}\n{refusal}")
            )
        except Exception as error:  # any other is a finding
            return Failure(Failure.of(error).kind, f"{outline}\n{Failure.of(error).detail}")
        return Failure(WRONG, f"{outline}\n{fault}") if fault else RIGHT


def _fault(
    model: onnx.ModelProto, compiled: Callable[..., Any], feed: Feed, want: list[np.ndarray] | None
) -> str | None:
    """Where ONNX Runtime and ONNX's own evaluator differ, either is right."""
    shapes = {name: x.shape for name, x in feed.items()}
    try:
        results = compiled(**feed)
    except apollo_tvm.InputError as error:
        is_empty = want is not None and not all(x.size for x in want)
        return (
            None
            if want is None or is_empty or _by_reference(model, feed) is None
            else f"at {shapes}: {error}"
        )
    if want is None and model.graph.node[0].op_type in _LENIENT:
        return None
    # An interpolated integer may fall on either side of a whole number.
    modes = (each.s for each in model.graph.node[0].attribute if each.name == "mode")
    got = list(results) if isinstance(results, tuple) else [results]
    slack = float(model.doc_string) or int(
        next(modes, b"") in (b"linear", b"cubic") and got[0].dtype.kind != "f"
    )
    difference = (
        "it takes sizes that ONNX Runtime refuses" if want is None else difference_of(got, want, slack)
    )
    if difference and (other := _by_reference(model, feed)) is not None and not difference_of(got, other):
        return None
    return difference and f"at {shapes}: {difference}"


def difference_of(got: Sequence[np.ndarray], want: Sequence[np.ndarray], slack: float = 0) -> str | None:
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"y{number} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        tolerance = _TOLERANCE.get(theirs.dtype.name, 0)
        sizes = np.abs(theirs[np.isfinite(theirs)].astype(float))
        typical = max(np.median(sizes), 1) if sizes.size else 1
        wrong = ~np.isclose(
            ours.astype(float), theirs, tolerance, max(tolerance * typical, slack), equal_nan=True
        )
        if wrong.any():
            first = f"{ours[wrong][0]}, not {theirs[wrong][0]}"
            return f"y{number} is wrong in {wrong.sum()} of {wrong.size}: {first}"
    return None


def by_onnx_runtime(model: onnx.ModelProto, feed: Feed) -> list[np.ndarray] | None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return list(onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed))
    except Exception:  # its errors have no common base
        return None


def _by_reference(model: onnx.ModelProto, feed: Feed) -> list[np.ndarray] | None:
    try:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, ReferenceEvaluator(model).run(None, feed)))
    except Exception:  # nor have these
        return None


@functools.cache
def _schemas(operator: str) -> list[Any]:
    """Oldest first."""
    domain, _, name = operator.rpartition(".")
    found = (each for each in get_all_operator_schema() if (each.domain, each.name) == (domain, name))
    return sorted(found, key=lambda each: each.since_version)


def _draw(operator: str, random: np.random.Generator) -> tuple[onnx.ModelProto, list[Feed]]:
    """The model's `doc_string` holds the slack of its results."""
    domain, _, name = operator.rpartition(".")
    versions = [each.since_version for each in _schemas(operator) if not each.deprecated]
    opset = int(np.clip(random.choice(versions), _OPSETS[0], _OPSETS[-1]))
    schema = [each for each in _schemas(operator) if each.since_version <= opset][-1]
    allowed = sorted(text[len("tensor(") : -1] for text in schema.inputs[name == "Where"].types)
    types = [_TYPES[each] for each in allowed if each in _TYPES]
    g = Draw(random, opset, str(random.choice(types + ["float32"] * len(types) * ("float32" in types))))
    operands = (NODES | CONTRIB_NODES)[operator](g)[: schema.max_input]
    while operands[-1] is None:
        operands = operands[:-1]
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    outputs = [f"y{n}" for n in range(min(g.outputs, schema.max_output))]
    attrs = {key: value for key, value in g.attrs.items() if key in schema.attributes}
    data = {n: x for n, x in zip(names, operands, strict=True) if isinstance(x, Data)}
    given = {n: x.values for n, x in zip(names, operands, strict=True) if isinstance(x, Given)}
    dims = _dimensions(g, data) | {n: list(x.shape) for n, x in given.items()}
    typed: dict[str, Data | np.ndarray] = {**data, **given}
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs, domain=domain, **attrs)],
        "node",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), dims[n])
            for n, x in typed.items()
        ],
        [onnx.ValueInfoProto(name=each) for each in outputs],
        [
            numpy_helper.from_array(x, n)
            for n, x in zip(names, operands, strict=True)
            if isinstance(x, np.ndarray)
        ],
    )
    opsets = [
        helper.make_opsetid("", 17 if domain else opset),
        *[helper.make_opsetid(domain, 1)] * bool(domain),
    ]
    sizes = {d: n for key, x in data.items() for d, n in zip(dims[key], x.shape, strict=True)}
    opened = [d for d in sizes if isinstance(d, str)]
    changes = [
        {},
        *({(d := g.pick(*opened)): g.pick(1, sizes[d] + 1, sizes[d] + 3)} for _ in range(4 * bool(opened))),
    ]
    feeds = [
        {n: _values(g, x, [(sizes | change)[d] for d in dims[n]]) for n, x in data.items()} | given
        for change in changes
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, doc_string=str(g.slack)), feeds


def _dimensions(g: Draw, data: dict[str, Data]) -> dict[str, list[int | str]]:
    """Equal lengths share a name in some models, and each has its own in others."""
    chance, shared = g.pick(0, 0, 0.4, 0.8), g.number(0, 1)
    return {
        key: [
            (f"n{n}" if shared else f"{key}_{axis}") if g.random.random() < chance else n
            for axis, n in enumerate(x.shape)
        ]
        for key, x in data.items()
    }


def _values(g: Draw, data: Data, shape: Sequence[int]) -> np.ndarray:
    if data.dtype == "bool":
        return np.asarray(g.random.random(shape) < 0.5)
    values = np.asarray(
        g.random.uniform(max(data.low, 0) if data.dtype[0] == "u" else data.low, data.high, shape)
    )
    if g.number(0, 2) == 0 and data.low < 0:  # ties and zeros
        values = np.asarray(np.rint(values * 2) / 2)
    return values.astype(data.dtype)
