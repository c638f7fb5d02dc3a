"""The kinds of model that `compile` takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx
import tvm

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.digest import digest
from apollo_tvm.frontend.limits import check_nodes, check_shape, check_tensors, count_nodes
from apollo_tvm.frontend.onnx.checks import check_model
from apollo_tvm.frontend.onnx.file import Arrays, load_apart, onnx_digest, onnx_signature
from apollo_tvm.frontend.onnx.importer import Constants, Flag, import_onnx
from apollo_tvm.frontend.onnx.order import in_order
from apollo_tvm.frontend.relax.open_sizes import resolve_open_sizes
from apollo_tvm.frontend.relax.source import relax_signature, specialize
from apollo_tvm.frontend.sizes.checks import check_sizes
from apollo_tvm.frontend.torch.source import import_torch, is_torch_source, torch_fingerprint
from apollo_tvm.runtime.signature import Dimension, Signature
from relay_passes.bindings import as_constant
from relay_passes.effects import CALLED_BY_MODEL

if TYPE_CHECKING:
    import torch

Source: TypeAlias = (
    "str | os.PathLike[str] | bytes | onnx.ModelProto | tvm.IRModule"
    " | torch.nn.Module | torch.export.ExportedProgram"
)
Examples = Sequence[Any] | Mapping[str, Any] | None
Shapes = Mapping[str, Sequence[int]] | None
Lengths = Mapping[Dimension, int]
Names = Mapping[tuple[int, int], str]
"""For an input's number and its axis."""


@dataclass(frozen=True)
class OpenSource:
    fingerprint: Callable[[], bytes | None]
    """Of the content and the shapes, without importing. None if they cannot be told."""
    imported: Callable[[Lengths, Flag], tuple[tvm.IRModule, Signature]]
    """With some open dimensions fixed. Its sizes are not yet checked."""
    flag: str | None = None
    """An input that is only one truth value, by which the graph branches."""
    renamed: Callable[[Names], OpenSource] | None = None
    """Where equal names of dimensions are only a hint, the same source with some of them changed."""

    def to_relax(self) -> tuple[tvm.IRModule, Signature]:
        module, signature = self.imported({}, None)
        return checked(module), signature


def open_source(source: Source, examples: Examples, shapes: Shapes) -> OpenSource:
    if isinstance(source, tvm.IRModule):
        return _open_relax(source, examples, shapes)
    if is_torch_source(source):
        return _open_torch(source, examples, shapes)
    model, arrays = load_apart(source) if isinstance(source, str | os.PathLike | bytes) else (source, {})
    if not isinstance(model, onnx.ModelProto):
        raise ModelError(
            f"cannot compile a {type(source).__name__}: give an ONNX path, model or bytes, a Relax IRModule, "
            "or a torch module or ExportedProgram"
        )
    return _open_onnx(model, arrays, examples, shapes)


def to_relax(
    source: Source, examples: Examples = None, shapes: Shapes = None
) -> tuple[tvm.IRModule, Signature]:
    return open_source(source, examples, shapes).to_relax()


def _open_relax(source: tvm.IRModule, examples: Examples, shapes: Shapes) -> OpenSource:
    signature = relax_signature(source).fixed(examples, shapes)
    check_nodes(count_nodes(source))
    module = specialize(source, signature)

    def imported(lengths: Lengths, _: Flag) -> tuple[tvm.IRModule, Signature]:
        narrow = specialize(module, relax_signature(module).narrowed(lengths))
        return resolve_open_sizes(narrow), relax_signature(narrow)

    return OpenSource(lambda: _relax_fingerprint(module), imported)


def _open_torch(source: Any, examples: Examples, shapes: Shapes) -> OpenSource:
    def imported(lengths: Lengths, _: Flag) -> tuple[tvm.IRModule, Signature]:
        module, signature = import_torch(source, examples, shapes)
        narrow = signature.narrowed(lengths)
        return specialize(module, narrow) if lengths else module, narrow

    return OpenSource(lambda: torch_fingerprint(source, examples, shapes), imported)


def _open_onnx(model: onnx.ModelProto, arrays: Arrays, examples: Examples, shapes: Shapes) -> OpenSource:
    check_model(model)
    signature = onnx_signature(model).fixed(examples, shapes)
    for each in signature.inputs:
        check_shape(each.name, each.shape or ())
    constants: Constants = {name: as_constant(array, is_own=True) for name, array in arrays.items()}
    return _onnx_source(in_order(model), arrays, signature, constants)


def _onnx_source(
    model: onnx.ModelProto, arrays: Arrays, signature: Signature, constants: Constants
) -> OpenSource:
    def imported(lengths: Lengths, flag: Flag) -> tuple[tvm.IRModule, Signature]:
        variant = 1 if lengths else 2 if flag and not flag[1] else 0
        return import_onnx(model, narrow := signature.narrowed(lengths), constants, flag, variant), narrow

    def renamed(names: Names) -> OpenSource:
        inputs = (
            replace(each, shape=tuple(names.get((n, axis), d) for axis, d in enumerate(each.shape or ())))
            for n, each in enumerate(signature.inputs)
        )
        return _onnx_source(model, arrays, replace(signature, inputs=tuple(inputs)), constants)

    conditions = {node.input[0] for node in model.graph.node if node.op_type == "If" and node.input}
    flags = (
        each.name for each in signature.inputs if each.name in conditions and set(each.shape or ()) <= {1}
    )
    return OpenSource(
        lambda: _onnx_fingerprint(model, arrays, signature), imported, next(flags, None), renamed
    )


def checked(module: tvm.IRModule) -> tvm.IRModule:
    check_tensors(module)
    module = check_sizes(module, checked_by_caller="main").clone()
    module["main"] = module["main"].with_attr(CALLED_BY_MODEL, True)
    return module


def _onnx_fingerprint(model: onnx.ModelProto, arrays: Arrays, signature: Signature) -> bytes:
    """Of what was read, so a file that changes meanwhile cannot be filed under the wrong key."""
    return digest([onnx_digest(model, arrays), repr(signature)]).encode()


def _relax_fingerprint(module: tvm.IRModule) -> bytes | None:
    """`structural_hash` has 64 bits, and ignores the names that the signature and the plan show."""
    return None if "external_mods" in module.attrs else digest([tvm.ir.save_json(module)]).encode()
