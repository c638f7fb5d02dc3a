"""Run Python with the packages of another commit."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@contextmanager
def environment_of(commit: str | None) -> Iterator[dict[str, str]]:
    """For a subprocess that imports our packages as they were then. None is the working tree."""
    with tempfile.TemporaryDirectory() as tree:
        if commit is not None:
            archive = subprocess.check_output(
                ["git", "archive", commit, "apollo_tvm", "relay_passes"], cwd=ROOT
            )
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        yield os.environ | {"PYTHONPATH": tree if commit else str(ROOT)}
