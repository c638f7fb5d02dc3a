"""Turn CUDA sources into one C++ file that exports a packed function for each kernel."""

from __future__ import annotations

import re
from collections.abc import Iterable

_INCLUDE = re.compile(r"^[ \t]*#include\b.*", re.MULTILINE)
_ALIGNMENT = r"(?:(?:__align__|alignas)\(\d+\) )?"
_SHARED_ARRAY = re.compile(rf"extern __shared__ {_ALIGNMENT}(?P<type>[\w ]+?) (?P<name>\w+)\[\];")
_STATIC_SHARED = re.compile(f"__shared__ {_ALIGNMENT}")  # only TVM's own kernels have these
_KERNEL = re.compile(
    r"__global__ void (?:__launch_bounds__\((?P<threads>\d+)[^)]*\) )?"
    r"(?P<name>\w+)\((?P<parameters>[^)]*)\)\s*\{"
)

_OPENING = """
#include "device.h"
#define EXPORT extern "C" __attribute__((visibility("default")))
EXPORT int __tvm_ffi___tvm_set_device() { return 0; }
"""

# Each source repeats the prelude and TVM's helpers, so each has a namespace.
_SOURCE = """
namespace source_{number} {{
namespace apollo {{ using namespace emulator::ptx; }}
#undef APOLLO_PRELUDE
#line 1 "{label}"
{text}
{entries}
}}
"""

_ENTRY = """
EXPORT const emulator::Entry entry_{name} =
    {{"{name}", "{names}", "{kinds}", {threads}, [] {{ {name}({arguments}); }}}};
EXPORT int __tvm_ffi_{name}(void*, const emulator::Value* values, int count) {{
  emulator::launch(entry_{name}, values, count);
  return 0;
}}
"""


def translate(sources: Iterable[tuple[str, str]]) -> str:
    """Each source comes with a label for the compiler's messages, and keeps its line numbers."""
    parts = [
        _SOURCE.format(
            number=number,
            label=label,
            text=_plain_cpp(text),
            entries="".join(map(_entry, _KERNEL.finditer(text))),
        )
        for number, (label, text) in enumerate(sources)
    ]
    return _OPENING + "".join(parts)


def _plain_cpp(text: str) -> str:
    pointer = r"\g<type>* const \g<name> = (\g<type>*)emulator::shared_memory();"
    return _STATIC_SHARED.sub("static ", _SHARED_ARRAY.sub(pointer, _INCLUDE.sub("", text)))


def _entry(kernel: re.Match[str]) -> str:
    names = re.findall(r"(\w+)\s*(?:,|$)", kernel["parameters"])
    return _ENTRY.format(
        name=kernel["name"],
        names="".join(f"{name} " for name in names),
        kinds="".join(_kind(each) for each in kernel["parameters"].split(",") if each.strip()),
        threads=kernel["threads"] or "INT32_MAX",
        arguments=", ".join(f"emulator::parameter({n})" for n in range(len(names))),
    )


def _kind(parameter: str) -> str:
    """As `Entry::kinds` has them."""
    kinds = {"*": "p", "float ": "f", "double ": "d", "int64_t ": "l", "long ": "l"}
    return next((kind for spelling, kind in kinds.items() if spelling in parameter), "i")
