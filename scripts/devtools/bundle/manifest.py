"""What a bundle holds, and where."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

OURS, STOCK = "apollo", "stock"
LAYERS = {"layers=1": 1, "layers=2": 2, OURS: 3}
_FILE = "manifest.json"


@dataclass(frozen=True)
class Module:
    """One engine's build of one row."""

    file: str | None = None
    kernels: int | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Manifest:
    arch: str | None
    """None for the CPU, on which a bundle can be rehearsed."""
    rows: dict[str, dict[str, Module]]

    @property
    def device(self) -> str:
        return "cuda" if self.arch else "cpu"

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> Manifest:
        data = json.loads((folder / _FILE).read_text(encoding="utf-8"))
        rows = {row: {e: Module(**m) for e, m in built.items()} for row, built in data.pop("rows").items()}
        return Manifest(**data, rows=rows)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
