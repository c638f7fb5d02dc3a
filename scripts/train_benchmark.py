"""Print the paper's table of training throughput for this machine."""

import sys

from training.benchmark.command import main

if __name__ == "__main__":
    sys.exit(main())
