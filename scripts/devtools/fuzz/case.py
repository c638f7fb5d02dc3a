"""One thing to try: a model, its inputs, and how to compile it. It is saved as a folder."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from devtools.fuzz.generate import RandomGraph
from devtools.fuzz.graphs import Feed

BACK_ENDS = ("cpu", "cuda")


@dataclass(frozen=True)
class Setup:
    back_end: str = "cpu"
    layers: int = 3
    arch: str = ""
    """An LLVM CPU or a CUDA architecture, if not the default one."""
    cores: int = 2
    """That a CPU model is planned for."""
    tiny: bool = False
    """Plan for a machine so small that every tensor is cut into many ragged tiles."""
    atomics: bool = False


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    runs: list[Feed]
    setup: Setup

    def save(self, folder: Path) -> None:
        """The inputs are laid out as in ONNX's own test data."""
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, folder / "model.onnx")
        (folder / "setup.json").write_text(json.dumps(asdict(self.setup)) + "\n")
        for number, run in enumerate(self.runs):
            data = folder / f"test_data_set_{number}"
            data.mkdir(exist_ok=True)
            for n, (name, array) in enumerate(run.items()):
                onnx.save_tensor(numpy_helper.from_array(array, name), data / f"input_{n}.pb")

    @classmethod
    def load(cls, folder: Path) -> Case:
        runs = [
            {x.name: numpy_helper.to_array(x) for x in map(onnx.load_tensor, sorted(data.glob("input_*.pb")))}
            for data in sorted(folder.glob("test_data_set_*"))
        ]
        setup = Setup(**json.loads((folder / "setup.json").read_text()))
        return cls(onnx.load(folder / "model.onnx"), runs, setup)


def random_case(seed: int, back_end: str) -> Case:
    random = np.random.default_rng([seed, 1])
    graph = RandomGraph(seed, int(random.choice([3, 6, 10, 14])), wide=True)
    cuda = back_end == "cuda"
    setup = Setup(
        back_end,
        layers=int(random.choice([1, 2, 3, 3, 3])),
        arch=str(random.choice(["", "", "sm_75", "sm_86"] if cuda else ["", "", "haswell", "x86-64-v2"])),
        cores=2 if cuda else int(random.choice([1, 2, 2, 5, 16])),
        tiny=random.random() < 0.35,
        atomics=cuda and random.random() < 0.25,
    )
    return Case(graph.model, graph.runs, setup)
