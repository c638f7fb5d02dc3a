"""Compile C and link libraries with the clang and lld of the `ziglang` package, all in memory.

`zig cc` is not used: it needs a folder for its cache, and first builds its own runtime for 20 s. So the
libraries name the system's by stubs, and depend on no version of glibc.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from apollo_tvm.errors import ModelError

SOURCES = Path(__file__).with_name("c")
# For each system: lld's name of its format, zig's of its headers, and clang's flags. Arm's atomics would
# otherwise be calls of a static library that we lack.
_SYSTEMS = {
    "x86_64 linux": ("elf_x86_64", "x86", ()),
    "aarch64 linux": ("aarch64linux", "aarch64", ("-mno-outline-atomics",)),
}
_SYSTEM_LIBRARIES = ("libm.so.6", "libgcc_s.so.1", "libpthread.so.0", "libdl.so.2", "libc.so.6")


def require_system(system: str) -> None:
    if system not in _SYSTEMS:
        raise ModelError(f"models are built for Linux on x86-64 or Arm64, and not for {system}")


@contextmanager
def in_memory(content: bytes) -> Iterator[str]:
    """The path of a file that lies in no folder.

    The loader knows a library by its path, so the path spells out the file's inode, which no other has.
    """
    with open(os.memfd_create("apollo-tvm"), "wb") as file:
        file.write(content)
        file.flush()
        bits = f"{os.fstat(file.fileno()).st_ino:b}"[::-1]
        yield "/proc/self/fd/" + bits.replace("0", "/").replace("1", "./") + str(file.fileno())


def compile_c(source: str, system: str, *flags: str) -> bytes:
    """An object file for the oldest CPU of `system`. The source may include the runtime's files."""
    require_system(system)
    library, (_, family, own) = _package("ziglang") / "lib", _SYSTEMS[system]
    names = f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"
    headers = library / "include", *(library / "libc/include" / name for name in names)
    folders = (f"-isystem{each}" for each in (*headers, SOURCES, _package("tvm_ffi") / "include"))
    target = f"--target={system.replace(' ', '-')}-gnu", "-D__GLIBC_MINOR__=28", "-nostdinc"
    # An object file holds its source's name, which for a file in memory would change from call to call.
    return _zig(["clang", *target, *own, *folders, *flags, "-O1", "-fPIC", "-c", "-xc", "-"], piped=source)


def link_objects(
    objects: Sequence[bytes], system: str, *flags: str, libraries: Sequence[bytes] = ()
) -> bytes:
    """A shared library. What it does not define is found in the process that loads it."""
    header = b"!<arch>\n"  # one archive, since a file for each kernel might pass the limit on open files
    members = (
        b"%-48s%-10d`\n%s%s" % (b"%d.o/" % n, len(x), x, b"\n" * (len(x) % 2)) for n, x in enumerate(objects)
    )
    return _link(
        system, ["--whole-archive", *flags], [header + b"".join(members), *libraries, *_stubs(system)]
    )


@cache
def _stubs(system: str) -> list[bytes]:
    return [_link(system, [f"--soname={name}"], [b""]) for name in _SYSTEM_LIBRARIES]


def _link(system: str, flags: Sequence[str], inputs: Sequence[bytes]) -> bytes:
    require_system(system)
    usual = "-shared", "-Bsymbolic-functions", "-znow", "--eh-frame-hdr", "--strip-debug", "--threads=1"
    return _zig(["ld.lld", "-m", _SYSTEMS[system][0], *usual, *flags], inputs)


def _zig(arguments: Sequence[str], inputs: Sequence[bytes] = (), piped: str = "") -> bytes:
    with ExitStack() as stack:
        paths = [stack.enter_context(in_memory(each)) for each in inputs]
        command = [str(_package("ziglang") / "zig"), *arguments, *paths, "-o", "-"]
        done = subprocess.run(
            command,
            input=piped.encode(),
            capture_output=True,
            pass_fds=[int(Path(path).name) for path in paths],
        )
    if done.returncode:
        raise ModelError(f"{arguments[0]} failed: {done.stderr.decode(errors='replace').strip()[:2000]}")
    return done.stdout


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModelError(f"this needs the package {name}, which is not installed")
    return Path(spec.origin).parent
