"""Random small encoders on padded batches. Skipping work must change nothing beyond rounding."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import apollo_tvm
from devtools.fuzz.findings import RIGHT, WRONG, Failure

WORDS, LONGEST, HEADS = 50, 150, 2
_LOWEST = torch.finfo(torch.float32).min
# From the scores and whether each query sees each key.
SPELLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "added lowest": lambda s, m: (s + (1 - m.float()) * _LOWEST).softmax(-1),
    "added 10,000": lambda s, m: (s + (1 - m.float()) * -1e4).softmax(-1),
    "added 5": lambda s, m: (s + (1 - m.float()) * -5).softmax(-1),
    "filled": lambda s, m: s.masked_fill(~m, -1e9).softmax(-1),
    "infinite": lambda s, m: s.masked_fill(~m, -math.inf).softmax(-1),
    "guarded": lambda s, m: torch.where((p := s.masked_fill(~m, -math.inf).softmax(-1)).isnan(), 0, p),
    "capped": lambda s, m: torch.where(m, (s / 5).tanh() * 5, _LOWEST).softmax(-1),
    "smoothed": lambda s, m: s.masked_fill(~m, -1e9).softmax(-1) + 0.01,
}
# From the last hidden state and the mask.
ENDINGS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "first": lambda h, m: h[:, 0],
    "last": lambda h, m: h[:, -1],
    "last real": lambda h, m: h[torch.arange(h.shape[0]), m.sum(1) - 1],
    "mean": lambda h, m: (h * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp(min=1),
    "product": lambda h, m: (m[:, None].to(h.dtype) @ h)[:, 0],
    "max": lambda h, m: h.masked_fill(m[..., None] == 0, -1e9).amax(1),
    "blind mean": lambda h, m: h.mean(1),
    "zeroed": lambda h, m: torch.where(m[..., None] > 0, h, 0),
    "both": lambda h, m: (h * m[..., None], h[:, 0].sum(0)),
    "all": lambda h, m: h,
    "one sample": lambda h, m: h[0, 0],
}
EXTRAS = (*["none"] * 5, "bias", "convolution", "shift", "gate", "centred", "huge")


@dataclass(frozen=True)
class MaskCase:
    spelling: str = "added lowest"
    ending: str = "mean"
    extra: str = "none"
    window: str = "all"
    layers: int = 2
    width: int = 16
    shape: tuple[int, int] | None = None
    """Of a batch, if it is fixed."""
    takes_rows: bool = False
    """Whether its input is the embedded tokens, some of whose padded rows are then not finite."""
    norms_first: bool = False
    declares: bool = False
    seed: int = 0

    @staticmethod
    def drawn(seed: int) -> MaskCase:
        draw = random.Random(seed)
        return MaskCase(
            spelling := draw.choice(list(SPELLINGS)),
            draw.choice(list(ENDINGS)),
            draw.choice(EXTRAS),
            draw.choice(["all", "all", "causal", "near", "both real"]),
            draw.randint(1, 2),
            draw.choice([8, 16, 34]),
            draw.choice([None, None, None, (1, 16), (2, 8), (3, 70), (16, 16)]),
            draw.random() < 0.2,
            draw.random() < 0.4,
            draw.random() < 0.3 and spelling != "added 5",
            seed,
        )

    def smaller(self) -> Iterator[MaskCase]:
        plain = MaskCase(layers=1, seed=self.seed)
        return (replace(self, **{name: x}) for name, x in vars(plain).items() if x != vars(self)[name])

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Padded on either side, with holes, with an empty sample, and not at all."""
        draw = np.random.default_rng(self.seed)
        for kind in ("right", "left", "holes", "empty", "full", "spoilt"):
            count, length = self.shape or (draw.integers(2, 6), draw.choice([4, 9, 65, LONGEST - 1]))
            mask = np.arange(length) < draw.integers(1, length + 1, (count, 1))
            mask = {"left": mask[:, ::-1], "holes": draw.random(mask.shape) < 0.5, "full": mask | True}.get(
                kind, mask
            )
            mask[-1] &= kind != "empty"
            given = draw.integers(WORDS, size=mask.shape)
            if self.takes_rows:
                given = draw.normal(size=(*mask.shape, self.width)).astype("float32")
                given[0, ~mask[0], 0] = np.nan if kind == "spoilt" else 1
            yield torch.from_numpy(given), torch.from_numpy(mask.astype("int64"))

    def compiled(self, **options: Any) -> Any:
        sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        program = torch.export.export(
            Encoder(self), next(self.batches()), dynamic_shapes=None if self.shape else (sizes,) * 2
        )
        declared = "mask" if self.declares else None
        return apollo_tvm.compile(program, cache=False, measure=False, skip_padding=declared, **options)

    def attempt(self) -> str | Failure:
        try:
            return self.check(self.compiled()) or self.check(self.compiled(skip_work=False)) or RIGHT
        except Exception as error:  # any is a finding
            return Failure.of(error)

    def check(self, model: Any) -> Failure | None:
        """Against eager PyTorch, with NaN in the same places."""
        for given, mask in self.batches():
            both = model(given, mask), Encoder(self)(given, mask)
            got, wanted = ([x] if isinstance(x, Tensor) else list(x) for x in both)
            if self.declares and wanted[0].shape[:-1] == mask.shape:
                wanted[0] = wanted[0].where(mask[..., None] > 0, 0)
            # A query that sees no key has scores near the mask's depth, which keep few digits.
            tolerance = 2e-2 if self.spelling == "added 10,000" or self.extra == "huge" else 3e-4
            for ours, theirs in zip(got, wanted, strict=True):
                if not torch.allclose(ours, theirs, tolerance, tolerance, equal_nan=True):
                    return Failure(
                        WRONG, f"off by {(ours - theirs).abs().max()} with the mask {mask.tolist()}"
                    )
        return None


class Encoder(nn.Module):
    def __init__(self, case: MaskCase) -> None:
        super().__init__()
        torch.manual_seed(case.seed)
        self.case, width = case, case.width
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(LONGEST, width)
        self.bias, self.mixer = nn.Embedding(2 * LONGEST, HEADS), nn.Conv1d(width, width, 3, padding=1)
        self.layers: Any = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, width) for _ in range(5)) for _ in range(case.layers)
        )
        self.requires_grad_(False)

    def forward(self, given: Tensor, mask: Tensor) -> Any:
        case, at = self.case, torch.arange(mask.shape[1])
        h = self._norm((given if case.takes_rows else self.words(given)) + self.places(at))
        seen, apart = mask[:, None, None] > 0, at[:, None] - at
        sees = {"causal": apart >= 0, "near": apart.abs() <= 2, "both real": mask[:, None, :, None] > 0}
        seen = seen & sees[case.window] if case.window in sees else seen
        for query, key, value, out, wide in self.layers:
            x = self._norm(h) if case.norms_first else h
            q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (query, key, value))
            scores = q @ k.mT * (3000 if case.extra == "huge" else 0.35)
            scores = scores + self.bias(apart + LONGEST).permute(2, 0, 1) if case.extra == "bias" else scores
            h = h + out((SPELLINGS[case.spelling](scores, seen) @ v).transpose(1, 2).flatten(2))
            h = self._extra(h + functional.gelu(wide(self._norm(h))), mask)
            h = h if case.norms_first else self._norm(h)
        return ENDINGS[case.ending](h, mask)

    def _norm(self, x: Tensor) -> Tensor:
        if self.case.norms_first:
            return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return functional.layer_norm(x, x.shape[-1:])

    def _extra(self, h: Tensor, mask: Tensor) -> Tensor:
        """Most of these let padded rows reach real ones."""
        extras: dict[str, Callable[[], Tensor]] = {
            "convolution": lambda: self.mixer(h.mT).mT,
            "shift": lambda: h + h.roll(1, 1),
            "gate": lambda: h * mask[..., None],
            "centred": lambda: h - h.mean(0),
        }
        return extras.get(self.case.extra, lambda: h)()
