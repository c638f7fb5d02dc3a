"""A session's model, held so that it can be read again after its file has been deleted or replaced."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.digest import digest


class Source:
    def __init__(self, descriptor: int, path: str | None) -> None:
        self.descriptor, self.path = descriptor, path
        weakref.finalize(self, os.close, descriptor)
        content = self._content()
        self.weight_files = (
            _weight_files(content, Path(path).parent) if path and b"location" in content else []
        )
        self.digest = self._digest(content)

    @staticmethod
    def of(model: str | bytes) -> Source:
        if isinstance(model, str):
            return Source(os.open(model, os.O_RDONLY), os.path.abspath(model))
        with open(descriptor := os.memfd_create("model.onnx"), "wb", closefd=False) as file:
            file.write(model)
        return Source(descriptor, None)

    def again(self) -> str | bytes:
        """The model as it was: its bytes, or its path if it has weights beside it."""
        with suppress(FileNotFoundError):
            content = Path(self.path).read_bytes() if self.path and self.weight_files else self._content()
            if self._digest(content) == self.digest:
                return self.path if self.path and self.weight_files else content
        raise ModelError(f"{self.path} is needed again, but has changed since the session was opened")

    def _content(self) -> bytes:
        return Path(f"/proc/self/fd/{self.descriptor}").read_bytes()

    def _digest(self, content: bytes) -> str:
        return digest([content, *(digest(_pieces(each)) for each in self.weight_files)])


def _weight_files(content: bytes, folder: Path) -> list[Path]:
    """Whoever opens a damaged model, or one that lacks a file, says so."""
    import onnx  # most models need no parsing here
    from google.protobuf.message import DecodeError

    from apollo_tvm.frontend.onnx.weights import files_of

    with suppress(DecodeError):
        return sorted(filter(Path.is_file, files_of(onnx.load_model_from_string(content), folder)))
    return []


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 24), b"")
