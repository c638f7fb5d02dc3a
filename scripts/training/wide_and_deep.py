"""Wide&Deep. Adam trains both parts, because PyTorch has no FTRL for the wide one."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .clicks import Config, data, embedding, tower
from .workload import Workload


class WideAndDeep(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.wide = embedding(config, 1)
        self.bias = nn.Parameter(torch.zeros(1))
        self.features = embedding(config, config.width)
        self.deep = tower(config)
        self.l2 = config.l2

    def forward(self, ids: Tensor, values: Tensor, clicked: Tensor) -> Tensor:
        values = values[..., None]
        wide = (self.wide(ids) * values).sum(1) + self.bias
        deep = self.deep((self.features(ids) * values).flatten(1))
        loss = F.binary_cross_entropy_with_logits((wide + deep).squeeze(1), clicked)
        return loss + self.l2 / 2 * self.features.weight.square().sum()


WORKLOAD = Workload(
    "Wide&Deep",
    WideAndDeep,
    data,
    partial(torch.optim.Adam, lr=3.5e-4),
    published=Config(vocabulary=200000, dropout=0.0),
    small=Config(vocabulary=200, dropout=0.0, fields=6, numeric_fields=2, width=8, hidden=(48, 48)),
    batch_sizes={"small": (32,), "cpu": (4000,), "gpu": (16000, 32000)},
)
