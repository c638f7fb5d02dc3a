"""Why something was not fused, as a value that a user can act on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Refusal:
    code: str
    """A short stable word, such as `cycle` or `footprint`."""
    detail: str

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"
