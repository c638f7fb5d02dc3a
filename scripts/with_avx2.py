"""Run a command as if this CPU had AVX2 and nothing later, such as `python -m apollo_tvm bench models`.

ONNX Runtime has no switch for that, and OpenVINO's switch does not reach its products of constant matrices.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from apollo_tvm.bench.engines import peer_switches
from apollo_tvm.runtime.toolchain import compile_c, link_objects

SOURCE, SYSTEM, AVX2_LANES = Path(__file__).with_name("devtools") / "hide_avx512.c", "x86_64 linux", 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs=argparse.PARSER)
    command = parser.parse_args().command
    with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as library:
        library.write(link_objects([compile_c(SOURCE.read_text(), SYSTEM)], SYSTEM))
        hidden = peer_switches(AVX2_LANES) | {"LD_PRELOAD": library.name}
        sys.exit(subprocess.call(command, env=os.environ | hidden))


if __name__ == "__main__":
    main()
