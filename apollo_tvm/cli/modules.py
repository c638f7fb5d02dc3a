"""The Relax module that a user's file holds or makes."""

from __future__ import annotations

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import tvm

from apollo_tvm.cli.options import Arrays, read_arrays
from apollo_tvm.compiler.subjects import public_functions
from apollo_tvm.errors import InputError, ModelError


def names_module(word: str) -> bool:
    return _split(word)[0].suffix.lower() in (".py", ".json")


def load_module(word: str) -> tvm.IRModule:
    """`FILE.json` is from `tvm.ir.save_json`. `FILE.py` is run, and `FILE.py:NAME` picks a module in it."""
    path, name = _split(word)
    if not path.is_file():
        raise ModelError(f"cannot read {path}: there is no such file")
    if path.suffix.lower() == ".json":
        try:
            found = tvm.ir.load_json(json.dumps(json.loads(path.read_bytes())))
        except (ValueError, RuntimeError, TypeError, KeyError) as error:
            raise ModelError(
                f"{path} is not an ONNX model, and was not written by this TVM's tvm.ir.save_json"
            ) from error
        names = {path.stem: found}
    else:
        with mock.patch.multiple(sys, argv=[str(path)], path=[str(path.parent), *sys.path]):
            names = runpy.run_path(str(path), run_name=path.stem)
    modules = {key: value for key, value in names.items() if isinstance(value, tvm.IRModule)}
    if name is None and len(set(map(id, modules.values()))) == 1:
        return next(iter(modules.values()))
    if name in modules:
        return modules[name]
    if not modules:
        raise ModelError(f"{path} leaves no IRModule at its top level, outside `if __name__ == '__main__'`")
    raise ModelError(f"name one of the modules of {path}, as in {path}:NAME; they are {', '.join(modules)}")


def _split(word: str) -> tuple[Path, str | None]:
    path, _, name = word.rpartition(":")
    return (Path(path), name) if path.lower().endswith(".py") else (Path(word), None)


def examples_for(module: tvm.IRModule, inputs: Path | None) -> dict[str, Arrays]:
    """An array serves each function that has a parameter of its name."""
    arrays = read_arrays(inputs) if inputs else {}
    parameters = {name: {p.name for p in each.params} for name, each in public_functions(module).items()}
    if unknown := arrays.keys() - set().union(*parameters.values()):
        raise InputError(f"--inputs holds {min(unknown)!r}, which is no parameter of {', '.join(parameters)}")
    return {name: {key: arrays[key] for key in names & arrays.keys()} for name, names in parameters.items()}
