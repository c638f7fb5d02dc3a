"""A saved model: an uncompressed zip archive, whose layout docs/deployment.md describes."""

from __future__ import annotations

import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime import native
from apollo_tvm.runtime.atomic import replacing
from apollo_tvm.runtime.library import Library
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.runtime.native import TVM_VERSION, memory_of
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.requirements import Condition, Requirements
from apollo_tvm.runtime.signature import Input, Signature

FORMAT_VERSION = 1
MANIFEST = "apollo-tvm.json"
_FIRST_NAME_OFFSET = 30
_CHUNK = 1 << 20
# What zipfile raises for a changed byte, by the field that it is in.
_DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, ValueError, OSError, OverflowError)


def is_saved_model(path: Path) -> bool:
    """The manifest comes first, so even a file that is cut short can be told."""
    with path.open("rb") as file:
        start = file.read(_FIRST_NAME_OFFSET + len(MANIFEST))
    return start.startswith(b"PK") and start.endswith(MANIFEST.encode())


def write_program(program: Program, path: Path, durable: bool = True) -> None:
    library = program.code.linked()
    manifest = {
        "version": FORMAT_VERSION,
        "tvm": TVM_VERSION,
        "machine": asdict(program.machine),
        "signature": asdict(program.signature),
        "requirements": asdict(program.requirements),
        "weights": [{"shape": list(w.shape), "dtype": str(w.dtype)} for w in program.weights],
        "fatbins": list(library.fatbins),
    }
    entries = {
        MANIFEST: json.dumps(manifest).encode(),
        "plan.json": program.plan.to_json().encode(),
        "bytecode": program.bytecode,
        "library.so": library.code,
        **{f"fatbins/{name}": code for name, code in library.fatbins.items()},
    }
    with replacing(path, durable) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(name), content)
        for number, weight in enumerate(program.weights):
            archive.writestr(zipfile.ZipInfo(f"weights/{number}"), memory_of(weight))


def read_program(path: Path) -> Program:
    """Runs none of the file's code. Every byte that is used has passed its checksum."""
    try:
        ours, file = is_saved_model(path), path.open("rb")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    with file:
        if not ours:
            raise ModelError(f"{path} is not a model that apollo-tvm saved")
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(_read(archive, MANIFEST))
                _check_versions(path, manifest)
                return _program(archive, manifest)
        except ModelError:
            raise
        except _DAMAGE as error:
            raise ModelError(f"{path} is damaged or cut short") from error


def _check_versions(path: Path, manifest: dict[str, Any]) -> None:
    if manifest["version"] != FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {manifest['version']}, and this apollo-tvm reads version "
            f"{FORMAT_VERSION}: upgrade apollo-tvm"
        )
    if manifest["tvm"].split(".")[:2] != TVM_VERSION.split(".")[:2]:
        raise ModelError(f"{path} was compiled with TVM {manifest['tvm']}, and this is TVM {TVM_VERSION}")


def _program(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> Program:
    fatbins = {name: _read(archive, f"fatbins/{name}") for name in manifest["fatbins"]}
    signature, needs, machine = (manifest[part] for part in ("signature", "requirements", "machine"))
    inputs = (Input(each["name"], each["dtype"], tuple(each["shape"])) for each in signature["inputs"])
    conditions = [Condition(**each) for each in needs["conditions"]]
    return Program(
        Signature(tuple(inputs), tuple(signature["outputs"])),
        Requirements(needs["input_shapes"], conditions, needs.get("indices", ()), needs["sizes"]),
        Plan.from_json(_read(archive, "plan.json").decode()),
        Machine(machine["system"], machine["cpu"], tuple(machine["features"]), machine["gpu"]),
        _read(archive, "bytecode"),
        Library(_read(archive, "library.so"), fatbins),
        tuple(_read_weight(archive, f"weights/{n}", **each) for n, each in enumerate(manifest["weights"])),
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


def _read_weight(archive: zipfile.ZipFile, name: str, shape: list[int], dtype: str) -> native.Tensor:
    """Read, not mapped: a mapped file that someone overwrites would crash the process."""
    weight = native.empty(shape, dtype)
    memory = memory_of(weight)
    with _open(archive, name) as entry:
        for start in range(0, len(memory), _CHUNK):
            memory[start : start + _CHUNK] = entry.read(_CHUNK)  # a wrong length is a ValueError
        if entry.read(1):
            raise zipfile.BadZipFile(f"{name} is too long")
    return weight
