"""What the two recommenders share: click logs laid out like Criteo's, and the deep tower."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn

from .workload import Batch


@dataclass(frozen=True)
class Config:
    vocabulary: int
    dropout: float
    fields: int = 39
    numeric_fields: int = 13
    width: int = 80
    hidden: tuple[int, ...] = (1024, 512, 256, 128)
    l2: float = 8e-5


def embedding(config: Config, width: int) -> nn.Embedding:
    table = nn.Embedding(config.vocabulary, width)
    nn.init.normal_(table.weight, std=0.01)
    return table


def tower(config: Config) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((config.fields * config.width, *config.hidden)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(config.dropout)]
    return nn.Sequential(*layers, nn.Linear(config.hidden[-1], 1))


def data(config: Config, samples: int, generator: torch.Generator) -> Batch:
    """A numeric field is one id with a value; a category is a long-tailed id in its own range, of value 1."""
    numeric, categorical = config.numeric_fields, config.fields - config.numeric_fields
    span = (config.vocabulary - numeric) // categorical
    ranks = (span ** torch.rand(samples, categorical, generator=generator)).long() - 1
    categories = numeric + span * torch.arange(categorical) + ranks
    ids = torch.cat([torch.arange(numeric).expand(samples, -1), categories], 1)
    values = torch.cat([torch.rand(samples, numeric, generator=generator), torch.ones_like(ranks)], 1)
    chance = torch.sigmoid(2 * values[:, 0] + 2 * (ranks[:, 0] % 2) - 3)
    return ids, values, torch.bernoulli(chance, generator=generator)
