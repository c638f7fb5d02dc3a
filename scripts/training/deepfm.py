"""DeepFM: a factorisation machine and a deep tower on the same embeddings, with Adam."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .clicks import Config, data, embedding, tower
from .workload import Workload


class DeepFM(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.linear = embedding(config, 1)
        self.features = embedding(config, config.width)
        self.deep = tower(config)
        self.l2 = config.l2

    def forward(self, ids: Tensor, values: Tensor, clicked: Tensor) -> Tensor:
        values = values[..., None]
        features = self.features(ids) * values
        linear = (self.linear(ids) * values).sum(1)
        pairs = 0.5 * (features.sum(1).square() - features.square().sum(1)).sum(1, keepdim=True)
        logits = linear + pairs + self.deep(features.flatten(1))
        loss = F.binary_cross_entropy_with_logits(logits.squeeze(1), clicked)
        return loss + self.l2 / 2 * (self.linear.weight.square().sum() + self.features.weight.square().sum())


WORKLOAD = Workload(
    "DeepFM",
    DeepFM,
    data,
    partial(torch.optim.Adam, lr=5e-4, eps=5e-8),
    published=Config(vocabulary=184965, dropout=0.1),
    small=Config(vocabulary=200, dropout=0.1, fields=6, numeric_fields=2, width=8, hidden=(48, 48)),
    batch_sizes={"small": (32,), "cpu": (4096,), "gpu": (8192, 16384)},
)
