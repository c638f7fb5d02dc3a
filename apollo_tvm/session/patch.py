"""Have libraries that open their own ONNX Runtime sessions get ours."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from apollo_tvm.session import peer
from apollo_tvm.session.session import InferenceSession, checked


class Patch:
    """In force until `undo`, or the end of its `with` block. Sessions that are open then stay as they are."""

    def __init__(self, replacements: Mapping[str, Any]) -> None:
        peer.originals()
        package = sys.modules["onnxruntime"]
        self._pairs = {name: (getattr(package, name), new) for name, new in replacements.items()}
        self._rebind(self._pairs)

    def undo(self) -> None:
        self._rebind({name: (new, old) for name, (old, new) in self._pairs.items()})

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    @staticmethod
    def _rebind(pairs: Mapping[str, tuple[Any, Any]]) -> None:
        """Also in each module that has already imported a name from onnxruntime."""
        for module in [each for each in list(sys.modules.values()) if each is not peer.originals()]:
            names = object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}
            names.update({name: new for name, (old, new) in pairs.items() if names.get(name) is old})


def patch_onnxruntime(**options: Any) -> Patch:
    """Make `onnxruntime.InferenceSession` ours. `options` are `compile`'s, for every such session."""
    session = type("InferenceSession", (InferenceSession,), {"_defaults": checked(options)})
    return Patch({"InferenceSession": session, "IOBinding": _IOBinding})


class _IOBinding:
    """ONNX Runtime's own would ask a session for its C++ object."""

    def __new__(cls, session: Any) -> Any:
        return session.io_binding()
