import subprocess
import sys


def test_the_partition_passes_do_not_need_the_back_end():
    probe = "import sys, relay_passes; sys.exit('apollo_tvm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", probe]).returncode == 0
