"""The real host code on the stand-in driver, in a process of its own."""

import subprocess
import sys
from pathlib import Path

from devtools import stand_in
from tests.cuda.devices import needs_emulator


@needs_emulator
def test_the_host_code_keeps_to_the_drivers_rules(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        str(Path(__file__).with_name("on_stand_in.py")),
    ]
    result = subprocess.run(command, env=stand_in.install(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
