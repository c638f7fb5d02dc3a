"""What NVRTC makes of three kernels, and what their accesses cost in the emulator. Nothing is timed."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich import box
from rich.table import Table

from apollo_tvm.bench import workloads
from apollo_tvm.bench.workloads import Workload
from apollo_tvm.targets.cuda.codegen import nvrtc
from apollo_tvm.targets.cuda.hardware import KIB, describe
from apollo_tvm.targets.cuda.target import CudaTarget
from devtools.emulator import counting, emulate

ARCH = "sm_90a"
# Large enough to be planned as at full size, and small enough to emulate.
KERNELS: dict[str, Callable[[], Workload]] = {
    "float16 matmul": partial(workloads.half_matmul, 2048, 1024, 1024),
    "float16 attention": partial(workloads.half_attention, 2, 1024),
    "LayerNorm": workloads.residual_layer_norm,
}
KINDS = {
    "MMA": "[HI]G?MMA",
    "conversions": "F2F.*|HADD2|I2F.*|F2I",
    "ldmatrix": "LDSM",
    "other memory": "LDGSTS|LD[GS]|ST[GS]",
    "float": "F(ADD|MUL|FMA|SEL|SETP|MNMX)|MUFU",
}
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\w+)([^;]*);")


def main_loop(fatbin: bytes) -> Counter[str]:
    """The instructions of the longest loop, or of the whole kernel if it has none, by their kinds."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.fatbin")).write_bytes(fatbin)
        text = subprocess.run(["cuobjdump", "-sass", path], capture_output=True, text=True, check=True).stdout
    code = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(text) if name != "NOP"]
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in code if name == "BRA"]
    first, last = max(
        ((to, at) for to, at in jumps if to < at), key=lambda j: j[1] - j[0], default=(0, code[-1][0])
    )
    names = (name for at, name, _ in code if first <= at <= last)
    return Counter(
        next((kind for kind, ops in KINDS.items() if re.fullmatch(ops, name)), "other") for name in names
    )


def facts_of(workload: Workload) -> dict[str, object]:
    model, gpu = emulate(workload.to_onnx(), target=CudaTarget.spec_of(ARCH)), describe(ARCH)
    with counting() as traffic:
        result = model(**workload.inputs)
    (source,), (launch,) = model.sources.values(), model.launches
    compiled = nvrtc.compile_at_best(source, ARCH)
    (used,), mix = compiled.resources.values(), main_loop(compiled.fatbin)
    least = sum(x.nbytes for x in (*workload.inputs.values(), *workload.weights, result))
    blocks = min(
        gpu.resident_threads // launch.block,
        gpu.registers // (launch.block * -(-used.registers // 8) * 8),
        (gpu.shared_bytes + KIB) // (launch.shared_bytes + KIB),  # the driver takes 1 KiB for each
    )
    return {
        "instructions in the main loop": mix.total(),
        **{f"of them {kind}": mix[kind] for kind in (*KINDS, "other")},
        "bytes asked of the caches / least": f"{traffic.global_bytes / least:.2f}",
        "of them uncoalesced": f"{traffic.uncoalesced_bytes / traffic.global_bytes:.0%}",
        "bank conflicts": traffic.bank_conflicts,
        "registers; spilled bytes": f"{used.registers}; {used.spilled_bytes}",
        "shared memory, KiB": launch.shared_bytes // KIB,
        "occupancy": f"{blocks * launch.block / gpu.resident_threads:.0%}",
    }


def machine_code_table() -> Table:
    columns = [facts_of(make()) for make in KERNELS.values()]
    table = Table("", *KERNELS, box=box.MARKDOWN)
    for row in columns[0]:
        table.add_row(row, *(str(column[row]) for column in columns))
    return table
