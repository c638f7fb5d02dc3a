"""What the workloads have in common.

model = workload.model("cpu")
optimizer = workload.optimizer(model.parameters())
model(*workload.batch("cpu", seed=0)).backward()
optimizer.step()
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

Size = Literal["small", "cpu", "gpu"]
Batch = tuple[Tensor, ...]


@dataclass(frozen=True)
class Workload:
    """`cpu` and `gpu` share the published architecture and differ in batch size; `small` is for tests."""

    title: str
    network: Callable[[Any], nn.Module]
    data: Callable[[Any, int, torch.Generator], Batch]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    published: Any
    small: Any
    batch_sizes: dict[Size, tuple[int, ...]]

    def model(self, size: Size, dropout: bool = True) -> nn.Module:
        """A module from a batch to its loss, with the same initial weights on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = self.network(self._config(size))
        for module in model.modules():
            if not dropout and isinstance(module, nn.Dropout):
                module.p = 0.0
            if not dropout and isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
        return model

    def batch(self, size: Size, seed: int = 0, samples: int | None = None) -> Batch:
        generator = torch.Generator().manual_seed(seed)
        return self.data(self._config(size), samples or self.batch_sizes[size][0], generator)

    def _config(self, size: Size) -> Any:
        return self.small if size == "small" else self.published
