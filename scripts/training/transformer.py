"""The base Transformer for translation: encoder, decoder and label smoothing, with Adam."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .text import PADDING, START, sentences
from .workload import Batch, Workload


@dataclass(frozen=True)
class Config:
    vocabulary: int = 37000
    width: int = 512
    feed_forward: int = 2048
    heads: int = 8
    layers: int = 6
    tokens: int = 128
    dropout: float = 0.1


class Translator(nn.Module):
    """Both languages and the output projection share one embedding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.words = nn.Embedding(config.vocabulary, config.width)
        nn.init.normal_(self.words.weight, std=config.width**-0.5)
        rates = 10000 ** (-torch.arange(0, config.width, 2) / config.width)
        angles = torch.arange(config.tokens)[:, None] * rates
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.register_buffer("future", torch.ones(config.tokens, config.tokens, dtype=torch.bool).triu(1))
        self.dropout = nn.Dropout(config.dropout)
        self.transformer = nn.Transformer(
            config.width,
            config.heads,
            config.layers,
            config.layers,
            config.feed_forward,
            config.dropout,
            batch_first=True,
        )

    def embed(self, words: Tensor) -> Tensor:
        return self.dropout(self.words(words) * math.sqrt(self.words.embedding_dim) + self.positions)

    def forward(self, source: Tensor, target: Tensor, answers: Tensor) -> Tensor:
        padding = source == PADDING
        hidden = self.transformer(
            self.embed(source),
            self.embed(target),
            tgt_mask=self.future,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
            tgt_is_causal=True,
        )
        logits = F.linear(hidden, self.words.weight)
        return F.cross_entropy(
            logits.flatten(0, 1), answers.flatten(), ignore_index=PADDING, label_smoothing=0.1
        )


def data(config: Config, samples: int, generator: torch.Generator) -> Batch:
    source, answers = (sentences(samples, config.tokens, config.vocabulary, generator) for _ in range(2))
    return source, F.pad(answers[:, :-1], (1, 0), value=START), answers


WORKLOAD = Workload(
    "Transformer",
    Translator,
    data,
    partial(torch.optim.Adam, lr=1e-4, betas=(0.9, 0.98), eps=1e-9),
    published=Config(),
    small=Config(vocabulary=64, width=32, feed_forward=32, heads=2, layers=1, tokens=16),
    batch_sizes={"small": (4,), "cpu": (2,), "gpu": (8, 16)},
)
