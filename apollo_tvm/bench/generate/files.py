"""The decoders, exported with the usual tools. Each file is made once and kept."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from apollo_tvm.bench.hub import cache_folder
from apollo_tvm.errors import ModelError

SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
STATE = {"past_key_values.*": "present.*"}
EXPORTER = (
    "APOLLO_EXPORT_PYTHON"  # Optimum pins an older transformers, so it may need an environment of its own
)


@dataclass(frozen=True)
class Decoder:
    name: str
    repository: str
    precision: str
    gguf_type: str | None = None
    """llama.cpp's weights of the same width."""
    contexts: tuple[int, ...] = (128, 2048)
    """The lengths of its prompts."""

    @property
    def hears(self) -> bool:
        return self.repository == WHISPER

    def file(self) -> Path:
        return self.folder() / ("decoder_model_merged.onnx" if self.hears else "model.onnx")

    def folder(self) -> Path:
        path = cache_folder() / "decoders" / self.name
        if not path.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                self._export(Path(scratch))
                os.replace(Path(scratch, "out"), path)
        return path

    def _export(self, scratch: Path) -> None:
        """Like llama.cpp, the text decoders give the scores of a prompt's last position only."""
        if self.hears:
            package, task = "optimum-onnx", "automatic-speech-recognition-with-past"
            words = ["optimum.exporters.onnx", "--task", task, "out"]
        else:
            package, extras = "onnxruntime-genai", ["--extra_options", "hf_token=false", "prune_lm_head=true"]
            words = [
                "onnxruntime_genai.models.builder",
                "-o",
                "out",
                "-p",
                self.precision,
                "-e",
                "cpu",
                *extras,
            ]
        python = os.environ.get(EXPORTER, sys.executable) if self.hears else sys.executable
        command = [python, "-m", words[0], "-m", self.repository, *words[1:]]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ModelError(f"cannot export {self.repository}, which needs the package {package}: {cause}")


def bytes_multiplied(file: Path) -> int:
    """Of the weights that a step must read: those of its products, in the branch that has a past."""
    graph = onnx.load(file).graph
    branches = [
        a.g for node in graph.node if node.op_type == "If" for a in node.attribute if a.name == "then_branch"
    ]
    nodes = [node for each in (graph, *branches) for node in each.node]
    sizes = {each.name: len(each.raw_data) for each in graph.initializer}
    views = {node.output[0]: node.input[0] for node in nodes if node.op_type in ("Transpose", "Reshape")}

    def operands() -> Iterator[str]:
        for node in nodes:
            yield from (views.get(name, name) for name in node.input if node.op_type.startswith("MatMul"))

    return sum(sizes.get(name, 0) for name in set(operands()))


DECODERS = {
    each.name: each
    for each in (
        Decoder("smollm2", SMOL, "fp32", "F32"),
        Decoder("smollm2-int8", SMOL, "int8", "Q8_0"),
        Decoder("smollm2-int4", SMOL, "int4", "Q4_0"),
        Decoder("whisper-tiny", WHISPER, "fp32", contexts=(4,)),
    )
}
