"""What a trial can find."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from pathlib import Path

WRONG = "wrong number"
RIGHT, REFUSED, IN_TORCH, UNTESTED = "right", "refused", "left to PyTorch", "untested"


@dataclass(frozen=True)
class Failure:
    kind: str
    """The same for failures that seem to have one cause."""
    detail: str

    @staticmethod
    def of(error: BaseException) -> Failure:
        cause = error
        while cause.__cause__:
            cause = cause.__cause__
        frames = traceback.extract_tb(cause.__traceback__)
        place = [frame for frame in frames if frame.filename.endswith(".py")][-1]
        kind = f"{type(error).__name__} in {Path(place.filename).stem}.{place.name}"
        return Failure(kind, "".join(traceback.format_exception(error)))
