"""Copy what `apollo_tvm.load` needs, and nothing else, into a folder for Python's path."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import shutil
from pathlib import Path

from apollo_tvm.errors import InputError
from apollo_tvm.runtime import host

_OURS = "__init__.py", "errors.py", "runtime/*.py", "runtime/c/*", "runtime/__pycache__/host.*.*[0-9]"
_OF_TVM = "lib/libtvm_runtime*.so"
_OF_FFI = "**/*.py", "**/*.so"


def copy_runtime(folder: Path, with_ffi: bool = True) -> None:
    """tvm-ffi is built for one version of Python, so a folder for another must get its own."""
    host.library_for(host.THIS_SYSTEM)  # kept beside the bytecode, for files of other releases
    packages = {"apollo_tvm": _OURS, "tvm": [_OF_TVM]} | ({"tvm_ffi": _OF_FFI} if with_ffi else {})
    for name, patterns in packages.items():
        home = Path(str(importlib.util.find_spec(name).origin)).parent  # type: ignore[union-attr]
        for path in (each for pattern in patterns for each in home.glob(pattern)):
            _copy(path, folder / name / path.relative_to(home))
    (folder / "tvm" / "__init__.py").touch()
    for name in ("apache-tvm", *["apache-tvm-ffi", "typing-extensions"] * with_ffi):
        for file in importlib.metadata.files(name) or ():
            if file.parts[0].endswith(".dist-info") or file.parts == ("typing_extensions.py",):
                _copy(Path(str(file.locate())), folder / file)


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in the way: name a new or empty folder")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
