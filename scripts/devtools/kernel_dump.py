"""Write every kernel of some models into a folder: kernel_dump.py FOLDER [MODEL...]

It uses only what is public, so it works with the packages of any commit.
"""

from __future__ import annotations

import contextlib
import io
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch
import tvm

from apollo_tvm.bench.workloads import WORKLOADS
from apollo_tvm.cli import main as command_line

CASES = Path(__file__).parents[2] / "tests" / "cases"
LANGUAGES = {"cpu": "llvm", "cuda": "cuda"}
# Addresses in LLVM's alias metadata, and the attributes of a fallback.
NOT_CODE = re.compile(r'(?<=!")0x[0-9a-f]+|^ *T\.func_attr.*', re.MULTILINE)


def explained(model: str) -> Iterator[tuple[str, str]]:
    """Planned with NVRTC if it is installed, which may find spills."""
    for target, language in LANGUAGES.items():
        arguments = ["", "explain", model, "--json", "--source", "--target", target, "--language", language]
        with (
            mock.patch.object(sys, "argv", arguments),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            try:
                command_line()
            except SystemExit as ended:
                if ended.code:
                    raise
        plan = json.loads(printed.getvalue())
        yield from ((f"{target}.{name}", source) for name, source in plan["sources"].items())


@tvm.instrument.pass_instrument
class FusedKernels:
    def __init__(self) -> None:
        self.bodies: list[str] = []

    def run_after_pass(self, module: tvm.IRModule, info: Any) -> None:
        if info.name == "FuseKernels":
            functions = sorted(module.functions_items(), key=lambda item: item[0].name_hint)
            self.bodies += [each.body.script() for _, each in functions if "apollo.kernel" in each.attrs]


def trained() -> Iterator[tuple[str, str]]:
    """The TIR of forward and backward graphs."""
    nn = torch.nn
    image = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.GroupNorm(2, 8), nn.MaxPool2d(2)
    )
    text = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoderLayer(32, 2, 64, activation="gelu"))
    seen = FusedKernels()
    with tvm.transform.PassContext(instruments=[seen]):
        for module, x in ((image, torch.ones(2, 3, 12, 12)), (text, torch.ones(2, 9, dtype=torch.int64))):
            options = {"cache": False, "library": "never"}
            torch.compile(module, backend="apollo", options=options)(x).sum().backward()
    return ((str(number), body) for number, body in enumerate(seen.bodies))


def standard_set(scratch: Path) -> Iterator[str]:
    yield from WORKLOADS
    for case in sorted(CASES.glob("*.onnxtxt")):
        path = scratch / f"{case.stem}.onnx"
        onnx.save(onnx.parser.parse_model(case.read_text(encoding="utf-8")), path)
        yield str(path)


def main(folder: Path, models: list[str]) -> None:
    def write(model: str, kernels: Iterator[tuple[str, str]]) -> None:
        for name, source in kernels:
            (folder / f"{Path(model).stem}.{name}").write_text(NOT_CODE.sub("", source), encoding="utf-8")

    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for model in models or standard_set(Path(scratch)):
            write(model, explained(model))
    if not models:
        write("torch", trained())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
