"""Parse an ONNX file, but leave its large weights where they lie.

Protobuf would hold each twice before we have copied it once, and fresh memory is slow to come by.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

LARGE = 1 << 16  # bytes
_PATH = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _WITH_LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def skim(file: BinaryIO) -> tuple[onnx.ModelProto, dict[int, range]]:
    """The model, and for the number of each initializer that lacks its `raw_data`, where that is."""
    model, places = onnx.ModelProto(), dict[int, range]()
    for graph in _merge_but(model, file, range(os.fstat(file.fileno()).st_size), _PATH[0]):
        for tensor in _merge_but(model.graph, file, graph, _PATH[1]):
            for data in _merge_but(model.graph.initializer.add(), file, tensor, _PATH[2]):
                places[len(model.graph.initializer) - 1] = data
    return model, places


def _merge_but(message: Message, file: BinaryIO, span: range, number: int) -> Iterator[range]:
    """Read a message's fields into it in their order, but yield the large ones of this number instead."""
    merged = at = span.start
    while at < span.stop:
        file.seek(at)
        field, kind = divmod(_varint(file), 8)
        if not field or kind not in (_VARINT, _WITH_LENGTH, *_FIXED_BYTES):
            raise DecodeError("ONNX has no such field")
        length = _FIXED_BYTES.get(kind) or _varint(file) * (kind == _WITH_LENGTH)
        content = range(file.tell(), file.tell() + length)
        if content.stop > span.stop:
            raise DecodeError("a field is cut short")
        if field == number and length >= LARGE:
            _merge(message, file, range(merged, at))
            yield content
            merged = content.stop
        at = content.stop
    _merge(message, file, range(merged, at))


def _merge(message: Message, file: BinaryIO, span: range) -> None:
    file.seek(span.start)
    message.MergeFromString(file.read(len(span)))


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        for byte in file.read(1):
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
    raise DecodeError("a number has no end")
