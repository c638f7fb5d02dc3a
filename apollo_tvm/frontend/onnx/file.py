"""Read an ONNX file, and what its graph takes and returns."""

from __future__ import annotations

import errno
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.digest import digest
from apollo_tvm.frontend.onnx.node import named_type
from apollo_tvm.frontend.onnx.skimming import skim
from apollo_tvm.frontend.onnx.weights import files_of, weights_of
from apollo_tvm.runtime.model_file import is_saved_model
from apollo_tvm.runtime.signature import Dimension, Input, Signature
from relay_passes.bindings import aligned_zeros
from relay_passes.expr.parse import VALUE_TYPES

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
_READERS = 4
_PLAIN_TYPES = {
    each: dtype
    for each in onnx.helper.get_all_tensor_dtypes()
    if (dtype := onnx.helper.tensor_dtype_to_np_dtype(each)).name in VALUE_TYPES
}


Arrays = dict[str, np.ndarray]
"""The elements of those initializers that a model has without them."""


def load_onnx(path: str | os.PathLike[str] | bytes) -> onnx.ModelProto:
    """From a file, with the weights beside it, or from a file's content."""
    model, arrays = load_apart(path)
    for tensor in model.graph.initializer:
        if tensor.name in arrays:
            tensor.raw_data = arrays.pop(tensor.name).tobytes()
    return model


def load_apart(path: str | os.PathLike[str] | bytes) -> tuple[onnx.ModelProto, Arrays]:
    """A file's large weights go straight to arrays that kernels can read, on several threads."""
    if isinstance(path, bytes):
        with suppress(DecodeError):
            if (model := onnx.load_model_from_string(path)).graph.output:
                return model, {}
        raise ModelError(f"these bytes are {_what_starts_with(path[:32])}")
    with _opened(path) as (model, file, places), ThreadPoolExecutor(_READERS) as readers:
        inner = [(model.graph.initializer[n], readers.submit(_read, file, at)) for n, at in places.items()]
        external = filter(external_data_helper.uses_external_data, weights_of(model))
        outer = [(each, readers.submit(_read_external, each, Path(path))) for each in external]
        contents = [(tensor, read.result()) for tensor, read in (*inner, *outer)]
    arrays, names = Arrays(), Counter(each.name for each in weights_of(model))
    own = {each.name for each in model.graph.initializer if names[each.name] == 1}
    for tensor, content in contents:
        tensor.ClearField("data_location")
        del tensor.external_data[:]
        if tensor.name in own and (array := _as_declared(content, tensor)) is not None:
            arrays[tensor.name] = array
        else:
            tensor.raw_data = content.tobytes()
    return model, arrays


def weight_files(path: Path) -> set[Path]:
    """The files beside an ONNX file that hold its weights."""
    with _opened(path) as (model, _, _):
        return files_of(model, path.parent)


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[onnx.ModelProto, BinaryIO, dict[int, range]]]:
    """The model without its large weights, its file, and where they lie in that."""
    form = onnx.serialization.registry.get_format_from_file_extension(Path(path).suffix)
    try:
        with open(path, "rb") as file:
            can_skim = form in (None, "protobuf") and file.seekable()
            model, places = skim(file) if can_skim else (onnx.load(file, form, load_external_data=False), {})
            if not model.graph.output:
                raise DecodeError("it has no outputs")
            yield model, file, places
    except IsADirectoryError as error:
        inside = ", ".join(sorted(each.name for each in Path(path).glob("*.onnx"))[:5])
        raise ModelError(
            f"{path} is a folder; give an ONNX file{f', such as its {inside}' * bool(inside)}"
        ) from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except _NOT_ONNX as error:
        raise ModelError(f"{path} is {_what_it_is(Path(path))}") from error


def _read(file: BinaryIO, span: range) -> np.ndarray:
    content, done = aligned_zeros([len(span)], np.uint8), 0
    while done < len(span):  # one call reads at most 2 GB
        if not (count := os.preadv(file.fileno(), [content[done:].data], span.start + done)):
            raise OSError(errno.EIO, "it has shrunk meanwhile")
        done += count
    return content


def _as_declared(content: np.ndarray, tensor: onnx.TensorProto) -> np.ndarray | None:
    """None if the elements are packed or damaged, which the importer deals with."""
    dtype = _PLAIN_TYPES.get(tensor.data_type)
    if dtype is not None and min(tensor.dims, default=1) > 0 and not tensor.HasField("segment"):
        with suppress(ValueError):
            return content.view(dtype).reshape(tuple(tensor.dims))
    return None


def _read_external(tensor: onnx.TensorProto, model: Path) -> np.ndarray:
    """ONNX's own loader follows no link, and each release of it checks and leaves something else."""
    entries = {each.key: each.value for each in tensor.external_data}
    data = model.parent / str(entries.get("location", ""))
    try:
        return _stretch_of(data, model, entries.get("offset", "0"), entries.get("length"))
    except (OSError, ValueError) as error:
        cause = f"unreadable ({error.strerror})" if isinstance(error, OSError) else str(error)
        raise ModelError(f"cannot load the weight {tensor.name!r} of {model}: {data} is {cause}") from error


def _stretch_of(data: Path, model: Path, offset: str, length: str | None) -> np.ndarray:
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
        if int(offset) + int(length or 0) > (size := data.stat().st_size):
            raise ValueError("cut short, or belongs to another model")
        return _read(file, range(int(offset), int(offset) + int(length) if length else size))


def _what_it_is(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if is_saved_model(path):
        return "already compiled: open it with apollo_tvm.load or `apollo-tvm run`"
    return _what_starts_with(start)


def _what_starts_with(start: bytes) -> str:
    guesses = (what for magic, what in _LOOKALIKES.items() if re.match(magic, start, re.DOTALL))
    return next(guesses, "not an ONNX model, or is cut short" if start else "empty")


def onnx_digest(model: onnx.ModelProto, arrays: Arrays) -> str:
    """The same whether its weights are apart or not."""
    with ThreadPoolExecutor(_READERS) as readers:
        hashes = readers.map(lambda each: digest([each.reshape(-1).view(np.uint8).data]), arrays.values())
        return digest(_content(model, dict(zip(arrays, hashes, strict=True))))


def _content(message: Message, apart: Mapping[str, str]) -> Iterator[bytes | str]:
    """All of a model, in pieces. Serialising it whole would copy every weight at once, and fail past 2 GB."""
    for field, value in message.ListFields():
        yield field.full_name
        if isinstance(value, onnx.GraphProto):
            yield from _content(value, apart)
        elif field.message_type is None:
            yield repr(value)
        else:
            for each in [value] if isinstance(value, Message) else value:
                if isinstance(each, onnx.TensorProto) and (each.name in apart or each.HasField("raw_data")):
                    yield repr((each.name, each.data_type, list(each.dims), each.HasField("segment")))
                    yield apart.get(each.name) or digest([each.raw_data])
                else:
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
