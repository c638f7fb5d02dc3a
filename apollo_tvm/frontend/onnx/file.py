"""Read an ONNX file, and what its graph takes and returns."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.onnx.node import named_type
from apollo_tvm.frontend.onnx.weights import files_of, weights_of
from apollo_tvm.runtime.model_file import is_saved_model
from apollo_tvm.runtime.signature import Dimension, Input, Signature

_LFS, _LFS_ADVICE = b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"
_EXPORT = "export the model to ONNX first"
_LOOKALIKES = {
    rb"....ORTM": "in ONNX Runtime's own format; give the .onnx file that it was made from",
    _LFS: _LFS_ADVICE,
    b"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint; {_EXPORT}",
    b"\x80[\x02-\x05]": f"a pickle, such as a PyTorch checkpoint; {_EXPORT}",
    rb".{4}\0{4}\{": f"a safetensors file, which has weights but no graph; {_EXPORT}",
    rb"(?i)\s*<(!doctype|html)": "a web page; the download probably failed",
}
_NOT_ONNX = (
    DecodeError,
    UnicodeDecodeError,
    onnx.parser.ParseError,
    json_format.ParseError,
    text_format.ParseError,
)


def load_onnx(path: str | os.PathLike[str] | bytes) -> onnx.ModelProto:
    """From a file, with the weights beside it, or from a file's content."""
    if isinstance(path, bytes):
        with suppress(DecodeError):
            if (model := onnx.load_model_from_string(path)).graph.output:
                return model
        raise ModelError(f"these bytes are {_what_starts_with(path[:32])}")
    model = _without_external_weights(path)
    for tensor in filter(external_data_helper.uses_external_data, weights_of(model)):
        _load_weight(tensor, Path(path))
    return model


def weight_files(path: Path) -> set[Path]:
    """The files beside an ONNX file that hold its weights."""
    return files_of(_without_external_weights(path), path.parent)


def _without_external_weights(path: str | os.PathLike[str]) -> onnx.ModelProto:
    try:
        model = onnx.load(path, load_external_data=False)
    except IsADirectoryError as error:
        inside = ", ".join(sorted(each.name for each in Path(path).glob("*.onnx"))[:5])
        raise ModelError(
            f"{path} is a folder; give an ONNX file{f', such as its {inside}' * bool(inside)}"
        ) from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except _NOT_ONNX as error:
        raise ModelError(f"{path} is {_what_it_is(Path(path))}") from error
    if not model.graph.output:
        raise ModelError(f"{path} is {_what_it_is(Path(path))}")
    return model


def _load_weight(tensor: onnx.TensorProto, model: Path) -> None:
    """ONNX's own loader follows no link, and each release of it checks and leaves something else."""
    entries = {each.key: each.value for each in tensor.external_data}
    data = model.parent / str(entries.get("location", ""))
    try:
        tensor.raw_data = _stretch_of(data, model, entries.get("offset", "0"), entries.get("length"))
    except (OSError, ValueError) as error:
        cause = f"unreadable ({error.strerror})" if isinstance(error, OSError) else str(error)
        raise ModelError(f"cannot load the weight {tensor.name!r} of {model}: {data} is {cause}") from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _stretch_of(data: Path, model: Path, offset: str, length: str | None) -> bytes:
    """A model must not read other files. In Hugging Face's cache it is itself a link, beside its weights."""
    folders = map(os.path.realpath, (model.parent, model.resolve().parent))
    if not any(map(Path(os.path.realpath(data)).is_relative_to, folders)):
        raise ValueError("outside the model's folder, or a link that leads out of it; copy it there")
    if not data.is_file():
        raise ValueError("not a file" if data.exists() else "missing")
    if not all(number.isdecimal() for number in (offset, length or "0")):
        raise ValueError(f"to be read at the offset {offset!r} and for the length {length!r}")
    with data.open("rb") as file:
        if file.read(len(_LFS)) == _LFS:
            raise ValueError(_LFS_ADVICE)
        if int(offset) + int(length or 0) > data.stat().st_size:
            raise ValueError("cut short, or belongs to another model")
        file.seek(int(offset))
        return file.read(int(length) if length else -1)


def _what_it_is(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if is_saved_model(path):
        return "already compiled: open it with apollo_tvm.load or `apollo-tvm run`"
    return _what_starts_with(start)


def _what_starts_with(start: bytes) -> str:
    guesses = (what for magic, what in _LOOKALIKES.items() if re.match(magic, start, re.DOTALL))
    return next(guesses, "not an ONNX model, or is cut short" if start else "empty")


def onnx_content(message: Message) -> Iterator[bytes]:
    """All of a model, in pieces. Serialising it whole would copy every weight at once, and fail past 2 GB."""
    for field, value in message.ListFields():
        yield field.full_name.encode()
        if isinstance(value, onnx.GraphProto):
            yield from onnx_content(value)
        elif field.message_type is None:
            yield repr(value).encode()
        else:
            for each in [value] if isinstance(value, Message) else value:
                yield each.SerializeToString(deterministic=True)


def onnx_signature(model: onnx.ModelProto) -> Signature:
    if not model.graph.output:
        raise ModelError("the model has no outputs")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = tuple(_input(value) for value in model.graph.input if value.name not in weights)
    return Signature(inputs, tuple(value.name for value in model.graph.output))


def _input(value: onnx.ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    if tensor.elem_type not in set(onnx.helper.get_all_tensor_dtypes()) - {onnx.TensorProto.STRING}:
        raise ModelError(f"input {value.name!r} is not a tensor of numbers")

    def dimension(number: int, dim: onnx.TensorShapeProto.Dimension) -> Dimension:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return dim.dim_param if dim.dim_param not in ("", "?") else f"{value.name}[{number}]"

    shape = (
        tuple(dimension(*pair) for pair in enumerate(tensor.shape.dim)) if tensor.HasField("shape") else None
    )
    return Input(value.name, named_type(tensor.elem_type), shape)
