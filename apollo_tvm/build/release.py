"""A digest of the compiler itself, which can be had without importing it."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from apollo_tvm.frontend.digest import digest

_PACKAGE = Path(__file__).parents[1]


def package_files(package: Path) -> Iterator[bytes | str]:
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if path.is_file() and "__pycache__" not in name.parts:
            yield from (name.as_posix(), path.read_bytes())


# Taken on import: a file that is edited later is not the code that runs.
COMPILER = digest(
    [
        *package_files(_PACKAGE),
        *package_files(_PACKAGE.with_name("relay_passes")),
        *map(
            importlib.metadata.version,
            ("apache-tvm", "apache-tvm-ffi", "onnx", "numpy", "ml_dtypes", "ziglang"),
        ),
        platform.system(),
        platform.machine(),
        *platform.libc_ver(),
    ]
)
RELEASE_NAME = f"{importlib.metadata.version('apollo-tvm')}+{COMPILER[:12]}"


def this_cpu() -> str:
    """The CPU's model and its extensions, as Linux lists them."""
    text = Path("/proc/cpuinfo").read_text()
    return "\n".join(
        sorted(set(re.findall(r"^(?:flags|Features|model|cpu family|CPU part|cache size)\b.*", text, re.M)))
    )
