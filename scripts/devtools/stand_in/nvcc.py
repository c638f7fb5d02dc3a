"""Stands in for nvcc. Its `kernel.fatbin` is a length, and then a library for the emulator."""

import runpy
import subprocess
import sys
from pathlib import Path


def main(translator: str, *arguments: str) -> None:
    *flags, runtime = arguments[: arguments.index("--")]
    if "--version" in arguments:
        print(f"the stand-in at {runtime}")
        return
    with Path(runtime).with_name("compiled").open("a") as log:
        log.write("1")
    cpp = runpy.run_path(translator)["translate"](
        [("kernel.cu", Path("kernel.cu").read_text(encoding="utf-8"))]
    )
    lenient = ["-O1", "-w", "-fno-strict-aliasing", "-fwrapv", "-fvisibility=hidden"]
    subprocess.run(
        ["g++", *flags, *lenient, "-okernel.so", "-xc++", "-", "-xnone", runtime],
        input=cpp.encode(),
        check=True,
    )
    code = Path("kernel.so").read_bytes()
    Path("kernel.fatbin").write_bytes(len(code).to_bytes(8, "little") + code)


if __name__ == "__main__":
    main(*sys.argv[1:])
