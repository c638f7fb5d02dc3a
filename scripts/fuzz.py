"""Compile random graphs and programs, compare them with a reference, and shrink each failure."""

import argparse
import re
import sys
from contextlib import closing
from pathlib import Path

from devtools.emulator import has_compiler
from devtools.fuzz import seeded, trial
from devtools.fuzz.campaign import fuzz, random_cases, replay
from devtools.fuzz.case import BACK_ENDS
from devtools.fuzz.worker import Worker

SEEDED = re.compile(rf"({'|'.join(seeded.KINDS)}):(\d+)")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--back-ends",
        nargs="+",
        choices=(*BACK_ENDS, *seeded.KINDS),
        default=BACK_ENDS,
        help="ONNX graphs on the cpu or on emulated cuda; the others are listed in docs/architecture.md",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("fuzz-failures"), help="gets a folder for each failed graph"
    )
    parser.add_argument("--patience", type=float, default=120, help="seconds after which a case hangs")
    parser.add_argument("--replay", nargs="+", metavar="CASE", help="a failure's folder, or such as torch:17")
    options = parser.parse_args()
    named = [(match[1], int(match[2])) for each in options.replay or () if (match := SEEDED.fullmatch(each))]
    folders = [Path(each) for each in options.replay or () if not SEEDED.fullmatch(each)]
    for folder in folders:
        if not (folder / "setup.json").is_file():
            parser.error(f"{folder} is not the folder of a saved failure")
    if options.seed < 0:
        parser.error("the seed must not be negative")
    chosen = [] if options.replay else list(dict.fromkeys(options.back_ends))
    if "cuda" in chosen and not has_compiler():
        parser.error("the CUDA emulator needs g++: install it, or give --back-ends cpu")
    graphs, kinds = ([each for each in chosen if each in names] for names in (BACK_ENDS, seeded.KINDS))
    share, failed = options.minutes / max(len(chosen), 1), False

    if folders or graphs:
        with closing(Worker(trial.attempt, options.patience)) as worker:
            cases = random_cases(options.seed, graphs, share * len(graphs))
            tally = replay(folders, worker) if folders else fuzz(cases, worker, options.out)
        print(tally)
        failed = bool(tally.failures)
    if named or kinds:
        with closing(Worker(seeded.attempt, options.patience)) as worker:
            verdicts, any_failed = seeded.fuzz(
                named or seeded.seeds(kinds, options.seed, share * len(kinds)), worker
            )
        print(
            *(f"{kind}: {count} {verdict}" for (kind, verdict), count in sorted(verdicts.items())), sep="\n"
        )
        failed |= any_failed
    return failed


if __name__ == "__main__":
    sys.exit(main())
