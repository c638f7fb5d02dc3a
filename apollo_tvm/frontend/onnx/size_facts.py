"""What the nodes of an ONNX model tell about its open sizes. The model is imported again if that is news."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tvm import relax, tirx

from apollo_tvm.frontend.onnx.open_dimensions import Meeting, unified
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.derived import DerivedSizes
from apollo_tvm.frontend.sizes.least_sizes import LeastSizes
from apollo_tvm.frontend.sizes.lengths import require, require_equal, shape_of
from apollo_tvm.runtime.signature import Signature
from relay_passes.bindings import known_shape
from relay_passes.expr.index import Atom, Axis, Index, product
from relay_passes.expr.term import substitute

_LARGE_ENOUGH = "an input as large as the model's filters"


class SizeFacts:
    """Each `who` names the node that needs a condition, for the message when a call breaks it."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.variables = signature, dict[str, tirx.Var]()
        self.derived, self._least = DerivedSizes(), LeastSizes()
        self._steps: dict[Atom, Axis] = {}  # of the loops around the node, with their bounds
        self._branches = 0  # how many lie around the node, of those that may not be taken
        self._meetings: list[Meeting] = []
        self._may_be_negative: set[Index] = set()
        self._settled = self.derived.facts

    def take_news(self) -> bool:
        """After an import: whether it found out something that earlier nodes would have liked to know."""
        has_settled = self.derived.facts > self._settled
        is_news = bool(self._meetings) or has_settled or any(map(self._least.imply, self._may_be_negative))
        self.signature = unified(self.signature, self._meetings) if is_news else self.signature
        self._meetings, self._may_be_negative, self._settled = [], set(), self.derived.facts
        return is_news

    @property
    def always_runs(self) -> bool:
        """Only such a node says something about the inputs' sizes."""
        return not self._branches

    @contextlib.contextmanager
    def may_not_run(self) -> Iterator[None]:
        self._branches += 1
        try:
            yield
        finally:
            self._branches -= 1

    @contextlib.contextmanager
    def in_step(self, step: Index, count: Index) -> Iterator[None]:
        """Nodes in here run only while `step` is below `count`."""
        (size,) = step.children
        self._steps[size] = Axis(f"step{len(self._steps)}", self.derived.expanded(count))
        try:
            with self.may_not_run():
                yield
        finally:
            del self._steps[size]

    def meet(self, meetings: Iterable[Meeting]) -> None:
        if self.always_runs:
            self._meetings += meetings

    def fix(self, length: Index, number: int) -> None:
        """The node needs this. If the length is an input's open dimension, that becomes fixed."""
        if any(str(length) in (each.shape or ()) for each in self.signature.inputs):
            self.meet([(number, str(length))])

    def same_size(self, first: Sequence[Index], second: Sequence[Index]) -> None:
        """The node needs the two shapes to hold equally many elements."""
        if self.always_runs:
            self.derived.settle(first, second)

    def joins(self, first: Sequence[Index], second: Sequence[Index], who: str) -> None:
        """The node needs two shapes to be equal, which may make a length a whole multiple too."""
        self.same_size(first, second)
        for pair in zip(first, second, strict=False) if self.always_runs else ():
            self.derived.join(*pair, who)

    def splits(self, own: Sequence[Index], parts: Sequence[Index], who: str, may_fix: bool) -> None:
        """The node reshapes a tensor, and so may need some of its lengths to be whole multiples, or fixed."""
        if self.always_runs:
            self.derived.split(own, parts, who)
        for length in (each for each in own if each.value is None and may_fix):
            # As when an exporter has written the length that it traced into the shape.
            others = product(own).exact_quotient(length)
            if others and (number := product(parts).exact_quotient(others)) and (number.value or 0) > 0:
                self.fix(length, number.hint)

    def fits(self, slack: Index) -> None:
        """The node needs a window to fit in its input, which is longer by `slack`."""
        if self.always_runs:
            self._least.learn(slack)

    def in_multiples(self, builder: relax.BlockBuilder, value: Any) -> Any:
        """With each length that must be a multiple spelled as one, so that views of its parts cancel."""
        is_tensor = (
            self.derived.multiples and isinstance(value, relax.Expr) and known_shape(value) is not None
        )
        own = shape_of(value) if is_tensor and self.always_runs else []
        multiples = {n: self.derived.multiples[n] for n in own if n in self.derived.multiples}
        if not multiples:
            return value
        for length, (whole, who) in multiples.items():
            require_equal(builder, length, whole, who)
        shape = [multiples[n][0] if n in multiples else n for n in own]
        return builder.emit(views.window(builder, value, [0] * len(own), [1] * len(own), shape))

    def unclamped(self, builder: relax.BlockBuilder, length: Index, who: str) -> Index:
        """Without the clamps that only such sizes would need as the rest of the model refuses."""
        if self._steps:
            bounded = substitute([length], {size: axis.index for size, axis in self._steps.items()})
            (length,) = substitute(bounded, {axis: size.index for size, axis in self._steps.items()})
        if (plain := self._least.simplified(length)) is not length:
            for size, least in self._least.least.items():
                require(builder, least, size.index, who, _LARGE_ENOUGH)
        solved = self.derived.solved.get(self.derived.expanded(plain), plain) if self.always_runs else plain
        require_equal(builder, plain, solved, f"a reshape after {who}")
        return solved

    def not_negative(self, builder: relax.BlockBuilder, length: Index, who: str) -> bool:
        """A quotient of `n - 3` is then the very length that a convolution has, and views stay views."""
        if implied := self._least.imply(length):
            require(builder, 0, length, who, _LARGE_ENOUGH)
        else:
            self._may_be_negative.add(length)
        return implied
