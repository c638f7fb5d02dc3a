"""Show which kernels differ between two commits. The status is 1 if any does."""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devtools.commits import ROOT, environment_of


def dump(commit: str | None, folder: Path, models: list[str]) -> None:
    command = [sys.executable, str(ROOT / "scripts" / "devtools" / "kernel_dump.py"), str(folder), *models]
    with environment_of(commit) as environment:
        subprocess.run(command, env=environment, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="by default, the working tree")
    parser.add_argument("--models", nargs="+", default=[], help="in place of the standard set")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        old, new = Path(folder, "old"), Path(folder, "new")
        with ThreadPoolExecutor() as pool:
            list(pool.map(dump, (options.old, options.new), (old, new), [options.models] * 2))
        status = subprocess.run(["diff", "-ruN", old.name, new.name], cwd=folder).returncode
        print(f"{len(list(new.iterdir()))} kernels compared: {'some' if status else 'none'} differ")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {' '.join(error.cmd)} failed")
