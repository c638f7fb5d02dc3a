"""Call an exported model through the C example."""

import subprocess
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[2] / "scripts/examples/run_model.c"


def through_c(folder, compiler="cc", emulator=()):
    """Raises `ValueError` with what the program printed."""
    program, work = folder.with_name("run_model"), folder.parent
    linked = [f"-I{folder}", f"-L{folder}", "-lapollo", f"-Wl,-rpath,{folder}"]
    subprocess.run([compiler, "-Wall", "-Werror", EXAMPLE, *linked, "-o", program], check=True)

    def run(*inputs, **named):
        words = []
        for n, x in enumerate([*inputs, *named.values()]):
            x.tofile(work / f"{n}.bin")
            words += [f"{n}.bin", x.dtype.name, ",".join(map(str, x.shape))]
        done = subprocess.run([*emulator, program, folder, *words], cwd=work, capture_output=True, text=True)
        if done.returncode:
            raise ValueError(f"{done.returncode}: {done.stderr}")
        types = [line.split("\t")[0].split() for line in done.stdout.splitlines() if "\t" in line]
        return tuple(
            np.fromfile(work / f"output{n}.bin", dtype).reshape(list(map(int, shape)))
            for n, (dtype, *shape) in enumerate(types)
        )

    return run
