"""Compile random ONNX graphs, compare them with float64, and shrink each failure to a small file."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

from apollo_tvm.emulator import has_compiler
from apollo_tvm.fuzz.campaign import fuzz, random_cases, replay
from apollo_tvm.fuzz.case import BACK_ENDS
from apollo_tvm.fuzz.worker import Worker


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--back-ends", nargs="+", choices=BACK_ENDS, default=BACK_ENDS, help="cuda is emulated"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("fuzz-failures"), help="gets a folder for each failure"
    )
    parser.add_argument("--patience", type=float, default=120, help="seconds after which a graph hangs")
    parser.add_argument("--replay", nargs="+", type=Path, metavar="FOLDER", help="try saved failures again")
    options = parser.parse_args()
    for folder in options.replay or ():
        if not (folder / "setup.json").is_file():
            parser.error(f"{folder} is not the folder of a saved failure")
    if options.seed < 0:
        parser.error("the seed must not be negative")
    if not options.replay and "cuda" in options.back_ends and not has_compiler():
        parser.error("the CUDA emulator needs g++: install it, or give --back-ends cpu")

    with closing(Worker(options.patience)) as worker:
        if options.replay:
            tally = replay(options.replay, worker)
        else:
            tally = fuzz(random_cases(options.seed, options.back_ends, options.minutes), worker, options.out)
    print(tally)
    return bool(tally.failures)


if __name__ == "__main__":
    sys.exit(main())
