"""A torch module or ExportedProgram as a source. torch is imported only once there is one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.limits import check_nodes
from apollo_tvm.frontend.quiet import ignoring
from apollo_tvm.runtime.signature import Signature

Shapes = Mapping[str, Sequence[int]] | None


def is_torch_source(source: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def import_torch(source: Any, examples: Any = None, shapes: Shapes = None) -> tuple[tvm.IRModule, Signature]:
    """Convert a module or an ExportedProgram, for inference, with a copy of its weights.

    A module needs `examples`: tensors or NumPy arrays, in order or by name. The model takes exactly
    their shapes and dtypes. An example that is no tensor, such as `use_cache=False`, is fixed and
    is no input. For symbolic sizes give `torch.export.export(..., dynamic_shapes=...)`: its dynamic
    dimensions stay open unless `examples` or `shapes` fix them, and sizes outside their exported
    ranges raise `InputError`.

    Nested inputs and results are flattened, and named by their keys (`logits`, `hidden_states.0`) or
    positions (`output0`). Results that are None are left out.

    `ModelError` names all unsupported operators at once. It also refuses a model that is random or
    that changes its inputs or buffers, as dropout and batch norm do until `.eval()` is called.
    """
    from apollo_tvm.frontend.torch.program import import_program

    with _quiet_and_plain():
        program = _program(source, examples, shapes)
        return import_program(program, *((examples, shapes) if program is source else (None, None)))


def torch_fingerprint(source: Any, examples: Any = None, shapes: Shapes = None) -> bytes | None:
    """A digest of the graph, the weights and the given shapes, or None where none would be safe.

    A module is traced for it, since nothing else says what its Python code computes.
    """
    from apollo_tvm.frontend.torch.fingerprint import fingerprint

    with _quiet_and_plain():
        program = _program(source, examples, shapes)
        digest = fingerprint(program)
    if digest is None or program is not source:
        return digest
    examples = [examples] if hasattr(examples, "shape") else examples or ()
    pairs = examples.items() if isinstance(examples, Mapping) else enumerate(examples)
    given = [(key, tuple(np.shape(x))) for key, x in pairs]
    return digest + repr((given, {name: tuple(map(int, s)) for name, s in (shapes or {}).items()})).encode()


def _program(source: Any, examples: Any, shapes: Shapes) -> Any:
    from apollo_tvm.frontend.torch.export import export_module

    exported = isinstance(source, sys.modules["torch"].export.ExportedProgram)
    program = source if exported else export_module(source, examples, shapes)
    check_nodes(len(program.graph.nodes))
    return program


@contextlib.contextmanager
def _quiet_and_plain() -> Iterator[None]:
    """torch warns about its own use of its deprecated functions."""
    with ignoring(FutureWarning):
        try:
            yield
        except NotImplementedError as error:
            raise ModelError(f"cannot import the torch program: {error}") from error
