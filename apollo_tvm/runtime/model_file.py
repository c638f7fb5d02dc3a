"""A saved model: an uncompressed zip archive, whose layout docs/deployment.md describes."""

from __future__ import annotations

import ctypes
import json
import math
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime import host, native
from apollo_tvm.runtime.description import description_of
from apollo_tvm.runtime.library import Library
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.runtime.native import TVM_VERSION, memory_of
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.program import DistinctWeights, Program, best_here
from apollo_tvm.runtime.released import upgraded_programs
from apollo_tvm.runtime.requirements import Condition, Requirements
from apollo_tvm.runtime.signature import Input, Kept, Output, Signature

FORMAT_VERSION = 3
ALIGNMENT = 64
WORTH_MAPPING = 4 << 20  # bytes
_PADDING_FIELD, _ZIP64_BYTES = 0xD935, 20
MANIFEST = "apollo-tvm.json"
_FIRST_NAME_OFFSET = 30
_CHUNK = 1 << 20
# What zipfile raises for a changed byte, by the field that it is in.
_DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, ValueError, OSError, OverflowError)


def is_saved_model(source: object) -> bool:
    """Whether this is the path of a saved model. The manifest comes first, so even a cut file can be told."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return False
    with open(source, "rb") as file:
        start = file.read(_FIRST_NAME_OFFSET + len(MANIFEST))
    return start.startswith(b"PK") and start.endswith(MANIFEST.encode())


def distinct_weights(programs: Sequence[Program]) -> tuple[list[native.Tensor], list[list[int]]]:
    """Each content once, and for each program the numbers of its own."""
    if not programs[1:]:
        return list(programs[0].weights), [list(range(len(programs[0].weights)))]
    known, places = DistinctWeights(), dict[native.Tensor, int]()
    numbers = [[places.setdefault(known.same_as(w), len(places)) for w in each.weights] for each in programs]
    return list(places), numbers


def write_archive(program: Program, file: BinaryIO) -> None:
    roots = [program, *program.siblings]
    weights, numbers = distinct_weights([each for root in roots for each in (root, *root.variants)])
    entries: dict[str, bytes] = {}

    def described(each: Program, prefix: str) -> dict[str, Any]:
        library, listed = each.code.linked(), zip(each.weights, numbers.pop(0), strict=True)
        parts = {
            "plan.json": each.plan.to_json().encode(),
            "bytecode": each.bytecode,
            "library.so": library.code,
        }
        parts |= {} if each.when else {"model.so": description_of(each)}
        parts |= {f"fatbins/{name}": code for name, code in library.fatbins.items()}
        entries.update((prefix + name, content) for name, content in parts.items())
        return {
            "machine": asdict(each.machine),
            "signature": asdict(each.signature),
            "requirements": asdict(each.requirements),
            "weights": [{"shape": list(w.shape), "dtype": str(w.dtype), "number": n} for w, n in listed],
            "fatbins": list(library.fatbins),
            "when": each.when,
            "release": each.release,
            "variants": [described(variant, f"{prefix}{n}/") for n, variant in enumerate(each.variants)],
        }

    programs = [described(each, f"{n}/") for n, each in enumerate(roots)]
    manifest = {"version": FORMAT_VERSION, "programs": programs, "tvm": TVM_VERSION, "host": host.DIGEST}
    entries |= {_host_name(each.machine.system): host.library_for(each.machine.system) for each in roots}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in ({MANIFEST: json.dumps(manifest).encode()} | entries).items():
            archive.writestr(zipfile.ZipInfo(name), content)
        for number, weight in enumerate(weights):
            entry = zipfile.ZipInfo(f"weights/{number}")
            gap = -(file.tell() + _FIRST_NAME_OFFSET + len(entry.filename) + 4 + _ZIP64_BYTES) % ALIGNMENT
            entry.extra = struct.pack("<HH", _PADDING_FIELD, gap) + bytes(gap)
            with archive.open(entry, "w", force_zip64=True) as stored:
                stored.write(memory_of(weight))


def _host_name(system: str) -> str:
    return f"hosts/{system.replace(' ', '-')}.so"


def read_program(path: Path, shared: bool = False) -> Program:
    """Read a saved model. Every byte that is used has passed its checksum, and no kernel is loaded."""
    try:
        ours, file = is_saved_model(path), path.open("rb")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    with file:
        if not ours:
            raise ModelError(f"{path} is not a model that apollo-tvm saved")
        if not shared or os.fstat(file.fileno()).st_size < WORTH_MAPPING:
            return read_archive(file, str(path))
        with _opened_archive(file, str(path)):  # for the runtime that it brings
            if (copy := host.runtime().apollo_sealed_copy(file.fileno())) < 0:
                raise ModelError(f"cannot read {path}: {os.strerror(ctypes.get_errno())}")
    with open(copy, "rb") as file:
        return read_archive(file, str(path), mmap.mmap(copy, 0, access=mmap.ACCESS_COPY))


def read_archive(file: BinaryIO, label: str, memory: mmap.mmap | None = None) -> Program:
    with _opened_archive(file, label) as (archive, manifest):
        content = cache(partial(_weight_bytes, archive, memory))
        programs = [_program(archive, *each, content) for each in upgraded_programs(manifest).items()]
    return best_here(programs)


@contextmanager
def _opened_archive(file: BinaryIO, label: str) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = json.loads(_read(archive, MANIFEST))
            _check_versions(label, manifest)
            for system in {each["machine"]["system"] for each in upgraded_programs(manifest).values()}:
                if _host_name(system) in archive.NameToInfo:
                    host.offer(system, manifest["host"], _read(archive, _host_name(system)))
            yield archive, manifest
    except ModelError:
        raise
    except _DAMAGE as error:
        raise ModelError(f"{label} is damaged or cut short") from error


def _check_versions(label: str, manifest: dict[str, Any]) -> None:
    """A later TVM may open it: the virtual machine checks the bytecode's own version when it starts."""
    if manifest["version"] not in range(1, FORMAT_VERSION + 1):
        raise ModelError(
            f"{label} has format version {manifest['version']}, and this apollo-tvm reads up to version "
            f"{FORMAT_VERSION}: upgrade apollo-tvm"
        )
    theirs, ours = (list(map(int, each.split(".")[:2])) for each in (manifest["tvm"], TVM_VERSION))
    if theirs > ours:
        raise ModelError(f"{label} was compiled with TVM {manifest['tvm']}, and this is TVM {TVM_VERSION}")


def _program(
    archive: zipfile.ZipFile, prefix: str, manifest: dict[str, Any], content: Callable[[int], native.Tensor]
) -> Program:
    def read(name: str) -> bytes:
        return _read(archive, prefix + name)

    def weight(shape: list[int], dtype: str, number: int) -> native.Tensor:
        raw = content(number)
        if raw.shape[0] != math.prod(shape) * native.ffi.dtype(dtype).itemsize:
            raise zipfile.BadZipFile("a weight has another length than its shape")
        return native.view(raw, shape, dtype)

    signature, needs, machine = (manifest[part] for part in ("signature", "requirements", "machine"))
    inputs = (Input(**each | {"shape": tuple(each["shape"])}) for each in signature["inputs"])
    state = (Kept(**each) for each in signature["state"])
    results = (
        Output(**x | {"shape": None if x["shape"] is None else tuple(x["shape"])})
        for x in signature.get("results", ())
    )
    variants = enumerate(manifest["variants"])
    conditions = [Condition(**each) for each in needs["conditions"]]
    return Program(
        Signature(tuple(inputs), tuple(signature["outputs"]), tuple(state), tuple(results)),
        Requirements(needs["input_shapes"], conditions, needs["indices"], needs["sizes"]),
        Plan.from_json(read("plan.json").decode()),
        Machine(**machine | {"features": tuple(machine["features"])}),
        read("bytecode"),
        Library(read("library.so"), {name: read(f"fatbins/{name}") for name in manifest["fatbins"]}),
        tuple(weight(**each) for each in manifest["weights"]),
        variants=tuple(_program(archive, f"{prefix}{n}/", each, content) for n, each in variants),
        when=manifest["when"],
        release=manifest.get("release", ""),
        description=read("model.so") if prefix + "model.so" in archive.NameToInfo else b"",
    )


def _open(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    entry = archive.getinfo(name)
    encrypted = entry.flag_bits & 1
    if encrypted or entry.compress_type != zipfile.ZIP_STORED or entry.compress_size != entry.file_size:
        raise zipfile.BadZipFile(f"{name} is not stored as it is")
    return archive.open(entry)


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    with _open(archive, name) as entry:
        return entry.read()


def _weight_bytes(archive: zipfile.ZipFile, memory: mmap.mmap | None, number: int) -> native.Tensor:
    """Where they lie in `memory`, if they are aligned there. Earlier releases did not align them."""
    name = f"weights/{number}"
    with _open(archive, name) as entry:
        facts = archive.getinfo(name)
        if memory is not None:
            name_at = facts.header_offset + _FIRST_NAME_OFFSET
            start = name_at + sum(struct.unpack_from("<HH", memory, name_at - 4))
            if start % ALIGNMENT == 0:
                content = np.frombuffer(memory, np.uint8, facts.file_size, start)
                if zlib.crc32(content.data) != facts.CRC:
                    raise zipfile.BadZipFile(f"{name} has changed")
                return native.ffi.from_dlpack(content)
        if facts.header_offset + facts.file_size > archive.start_dir:
            raise zipfile.BadZipFile(f"{name} is longer than the file")
        weight = native.empty([facts.file_size], "uint8")
        target = memory_of(weight)
        for start in range(0, len(target), _CHUNK):
            target[start : start + _CHUNK] = entry.read(_CHUNK)  # a wrong length is a ValueError
    return weight
