"""Time a published model alone, and beside a program that spins on one of its cores."""

import argparse
import os
import statistics
import subprocess
import sys
from functools import partial

import apollo_tvm
from apollo_tvm.bench.hub import HUB_MODELS
from apollo_tvm.cost.timer import repeating

ROUNDS, TURN_SECONDS = 5, 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="minilm", choices=HUB_MODELS)
    published = HUB_MODELS[parser.parse_args().model]
    inputs = published.inputs()
    turn = repeating(partial(apollo_tvm.compile(published.onnx_file(), inputs), **inputs), TURN_SECONDS)
    ratios = []
    for _ in range(ROUNDS):
        _, alone = turn(), turn()  # the first lets the pool forget the busy core
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
            try:
                os.sched_setaffinity(spinner.pid, [max(os.sched_getaffinity(0))])
                ratios.append(turn() / alone)
            finally:
                spinner.kill()
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{statistics.median(ratios):.2f} times as long beside a busy core ({spread})")


if __name__ == "__main__":
    main()
