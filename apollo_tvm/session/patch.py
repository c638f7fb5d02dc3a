"""Have libraries that open their own ONNX Runtime sessions get ours."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from apollo_tvm.session import peer
from apollo_tvm.session.binding import IOBinding
from apollo_tvm.session.session import InferenceSession, checked

_in_force: list[Patch] = []


class Patch:
    """In force until `undo`, or the end of its `with` block. Sessions that are open then stay as they are."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        session = _StandIn("InferenceSession", (InferenceSession,), {"_defaults": options, "_is_patch": True})
        self.classes = {"InferenceSession": session, "IOBinding": _StandIn("IOBinding", (_Binding,), {})}
        _switch([*_in_force, self])

    def undo(self) -> None:
        _switch([each for each in _in_force if each is not self])

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_onnxruntime(**options: Any) -> Patch:
    """Make `onnxruntime.InferenceSession` ours. `options` are `compile`'s, for every such session."""
    return Patch(checked(options))


def _switch(patches: list[Patch]) -> None:
    """The last one counts, also in each module that has already imported a name from onnxruntime."""
    originals = peer.originals()
    old, new = (each[-1].classes if each else vars(originals) for each in (_in_force, patches))
    for module in [each for each in list(sys.modules.values()) if each is not originals]:
        names = object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}
        is_ours = names.get("__name__", "").startswith("apollo_tvm")
        for name in () if is_ours else ("InferenceSession", "IOBinding"):
            if names.get(name) is old[name]:
                names[name] = new[name]
    _in_force[:] = patches


class _StandIn(type):
    """Both ONNX Runtime's objects and ours count as its instances."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if _StandIn in map(type, cls.__bases__):  # a library's own subclass
            return super().__instancecheck__(instance)
        ours = IOBinding if cls.__name__ == "IOBinding" else InferenceSession
        return isinstance(instance, (ours, getattr(peer.originals(), cls.__name__)))


class _Binding:
    """ONNX Runtime's own would ask a session for its C++ object."""

    def __new__(cls, session: Any) -> Any:
        return session.io_binding()
