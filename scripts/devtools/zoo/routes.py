"""The ways by which a network reaches us, each checked against eager PyTorch at untraced sizes."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

import apollo_tvm
from apollo_tvm.bench.hub import cache_folder
from apollo_tvm.bench.measure import Measurement, check_outputs
from apollo_tvm.frontend.digest import digest
from apollo_tvm.runtime.atomic import replacing
from devtools.emulator import emulate
from devtools.zoo.network import Network, Use

EXPORTERS = "onnx", "onnx-script"  # PyTorch's own default, and its older one, which traces TorchScript
ROUTES = (*EXPORTERS, "export", "compile", "emulator")
RIGHT, NOT_EXPORTED = "right", "PyTorch cannot export it"


class CannotExport(Exception):
    """The fault is not ours."""


def expected(network: Network, use: Use) -> list[np.ndarray]:
    return [each.numpy() for each in tree_leaves(network.module()(*network.tensors(use)))]


def onnx_file(network: Network, exporter: str) -> Path:
    """It is kept for as long as the zoo's definitions and the exporting packages stay the same."""
    definitions = digest(
        [
            each.read_text(encoding="utf-8")
            for each in sorted(Path(__file__).parent.glob("*.py"))
            if _defines(each)
        ]
    )
    path = cache_folder() / f"zoo-{definitions[:12]}" / f"{network.name}.{exporter}.onnx"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        content = _exported(network, exporter == EXPORTERS[0])
        with replacing(path) as file:
            file.write(content)
    return path


def any_onnx_file(network: Network) -> Path:
    try:
        return onnx_file(network, EXPORTERS[0])
    except CannotExport:
        return onnx_file(network, EXPORTERS[1])


def check(network: Network, route: str) -> str:
    """`RIGHT`, `NOT_EXPORTED`, or what went wrong."""
    try:
        model = _model(network, route)
        for use in (Use.SMALLEST,) if route == "emulator" else (Use.TIMED, Use.SMALLEST):
            got = tree_leaves(model(*network.tensors(use)))
            check_outputs([each.numpy() for each in got], expected(network, use), result := Measurement())
            if result.failure:
                return result.failure
    except CannotExport:
        return NOT_EXPORTED
    except Exception as error:  # any failure is the result
        if not _runs_without_us(network, route):
            return NOT_EXPORTED
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return RIGHT


def _model(network: Network, route: str) -> Callable[..., Any]:
    if route in EXPORTERS:
        return apollo_tvm.compile(onnx_file(network, route))
    if route == "emulator":
        return emulate(any_onnx_file(network))
    if route == "compile":
        torch.compiler.reset()
        return torch.compile(network.module(), backend="apollo", dynamic=True)
    return apollo_tvm.compile(_program(network))


def _program(network: Network) -> Any:
    module = network.module()
    with _exporting():
        return torch.export.export(
            module, network.tensors(Use.TRACED), dynamic_shapes=_dynamic(network, module)
        )


def _runs_without_us(network: Network, route: str) -> bool:
    """An exporter may write an invalid graph, or fix a size without a word."""
    try:
        with _exporting():
            if route == "export":
                _program(network).module()(*network.tensors(Use.TIMED))
            elif route in EXPORTERS:
                onnxruntime.InferenceSession(onnx_file(network, route)).run(None, network.inputs(Use.TIMED))
    except CannotExport:
        return False
    return True


def _exported(network: Network, by_default: bool) -> bytes:
    module, names, examples = (
        network.module(),
        [port.name for port in network.ports],
        network.tensors(Use.TRACED),
    )
    with _exporting():
        if by_default:
            model = torch.onnx.export(
                module, examples, input_names=names, dynamic_shapes=_dynamic(network, module)
            ).model_proto
        else:
            axes = dict(zip(names, network.open_axes, strict=True))
            torch.onnx.export(
                module, examples, file := io.BytesIO(), input_names=names, dynamic_axes=axes, dynamo=False
            )
            model = onnx.load_from_string(file.getvalue())
    for value, opened in zip(model.graph.input, network.open_axes, strict=False):
        if not all(value.type.tensor_type.shape.dim[axis].dim_param for axis in opened):
            raise CannotExport("it has fixed an open dimension")
    return model.SerializeToString()


def _dynamic(network: Network, module: torch.nn.Module) -> Any:
    axes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in network.open_axes)
    takes_any = any(
        each.kind is each.VAR_POSITIONAL for each in inspect.signature(module.forward).parameters.values()
    )
    return (axes,) if takes_any else axes


def _defines(path: Path) -> bool:
    return path.stem not in ("routes", "speed", "report")


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # the exporters' errors have no common class
        raise CannotExport(str(error)) from error
    finally:
        logging.disable(logging.NOTSET)
