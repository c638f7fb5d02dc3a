"""Run PyTorch's own operator samples through the back end, forward and backward, beside eager mode."""

import argparse
import sys
import warnings
from collections import Counter
from contextlib import closing

from devtools.fuzz import opinfo
from devtools.fuzz.findings import Failure
from devtools.fuzz.worker import Worker


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="such as nn.functional.gelu; by default, all")
    parser.add_argument("--samples", type=int, default=4, help="in float32, and as many in other types")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every sample, and whole tracebacks")
    options = parser.parse_args()
    if unknown := set(options.operators) - set(opinfo.OPERATORS):
        parser.error(f"PyTorch has no samples for {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    tally: Counter[str] = Counter()
    operators, failed = options.operators or list(opinfo.OPERATORS), False
    with closing(Worker(opinfo.attempt)) as worker:
        for sample in (
            s for name in operators for s in opinfo.samples_of(name, options.samples, options.seed)
        ):
            verdict = worker.attempt(sample)
            if isinstance(verdict, Failure):
                failed, lines = True, verdict.detail.strip().splitlines()
                print(
                    f"FAIL {sample}: {verdict.kind}:",
                    *lines[0 if options.verbose else -1 :],
                    sep="\n  ",
                    flush=True,
                )
            elif options.verbose:
                print(f"{sample}: {verdict}", flush=True)
            tally[verdict.kind if isinstance(verdict, Failure) else verdict] += 1
    counts = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
    print(f"{tally.total()} samples of {len(operators)} operators: {counts}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
