"""Open what earlier releases stored. `tests/released/` has files that each of them wrote."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from apollo_tvm.errors import InputError
from apollo_tvm.runtime.native import copy_to_numpy, ffi, function

CHECK_BRANCH = "apollo_tvm.check_branch"
RUN_OR_CAPTURE = "vm.builtin.cuda_graph.run_or_capture"


def upgraded_programs(manifest: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The programs of a saved model as today's format describes them, by the prefix of their entries.

    Version 1 has one program, at the top of the manifest. Its first files lack some fields.
    """
    if manifest["version"] > 1:
        return {f"{n}/": each for n, each in enumerate(manifest["programs"])}
    filled = {
        "signature": {"state": ()} | manifest["signature"],
        "requirements": {"indices": ()} | manifest["requirements"],
        "weights": [{"number": n} | each for n, each in enumerate(manifest["weights"])],
    }
    return {"": {"variants": (), "when": ()} | manifest | filled}


def upgraded_kernel(fields: dict[str, Any]) -> dict[str, Any]:
    """A kernel of a stored plan. The first plans do not say who scheduled a fallback."""
    return {"scheduled_by": "TVM"} | fields if fields.get("fallback") else fields


def stores_past_rows(features: Sequence[str], library: bytes, plan: Any) -> bool:
    """Whether it is AVX-512 code of the first release, which had no pool, and writes narrow integers.

    Such a kernel may store a row's last element as a whole word. On one thread the next row overwrites the
    excess, and after the last row there must be room for it.
    """
    if "avx512f" not in features or b"apollo_pool1" in library:
        return False
    narrow = {"bool", "int8", "uint8", "int16", "uint16"}
    return any(
        not each.launch or narrow.intersection(each.launch.writes)
        for each in plan.kernels
        if not each.fallback
    )


def allocate_with_room(stock: Any, machine: Any, shape: Sequence[int], *others: Any) -> Any:
    """The virtual machine's `alloc_storage`, for such kernels."""
    return stock(machine, ffi.Shape([shape[0] + 64]), *others)


def check_branch(condition: Any, taken: int, slacks: Sequence[int], needs: str) -> Any:
    """Check the sizes that a branch needs. The bytecode of the first saved models calls it before an `If`."""
    value = copy_to_numpy(condition) if isinstance(condition, ffi.Tensor) else condition
    if min(slacks) < 0 and bool(value) == taken:
        broken = next(need for need, slack in zip(json.loads(needs), slacks, strict=True) if slack < 0)
        raise InputError(f"in the branch that these inputs take, {broken}")
    return condition


def run_plainly(machine: Any, launches: Any, arguments: Sequence[Any], *_: Any) -> Any:
    """Launch what the first CUDA models would capture. A capture keeps other threads from synchronizing."""
    return function("vm.builtin.invoke_closure")(machine, launches, *arguments)
