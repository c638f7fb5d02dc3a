"""BERT-base pre-training: masked words and next-sentence prediction, with AdamW."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .text import MASK, PADDING, sentences
from .workload import Batch, Workload


@dataclass(frozen=True)
class Config:
    vocabulary: int = 30522
    width: int = 768
    feed_forward: int = 3072
    heads: int = 12
    layers: int = 12
    positions: int = 512
    tokens: int = 128
    predictions: int = 20
    dropout: float = 0.1


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.query, self.key, self.value, self.output = (
            nn.Linear(config.width, config.width) for _ in range(4)
        )
        self.attention_norm = nn.LayerNorm(config.width, eps=1e-12)
        self.expand = nn.Linear(config.width, config.feed_forward)
        self.contract = nn.Linear(config.feed_forward, config.width)
        self.norm = nn.LayerNorm(config.width, eps=1e-12)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        dropout = self.dropout.p if self.training else 0.0
        context = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, dropout_p=dropout)
        x = self.attention_norm(x + self.dropout(self.output(context.transpose(1, 2).flatten(2))))
        return self.norm(x + self.dropout(self.contract(F.gelu(self.expand(x)))))


class Bert(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.words = nn.Embedding(config.vocabulary, width)
        self.positions = nn.Embedding(config.positions, width)
        self.segments = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, eps=1e-12)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=1e-12))
        self.word_bias = nn.Parameter(torch.zeros(config.vocabulary))
        self.next_sentence = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(
        self, words: Tensor, segments: Tensor, masked: Tensor, answers: Tensor, is_next: Tensor
    ) -> Tensor:
        positions = torch.arange(words.shape[1], device=words.device)
        x = self.dropout(self.norm(self.words(words) + self.positions(positions) + self.segments(segments)))
        visible = (words != PADDING)[:, None, None, :]
        for layer in self.layers:
            x = layer(x, visible)
        hidden = x.gather(1, masked[..., None].expand(-1, -1, x.shape[-1]))
        logits = F.linear(self.transform(hidden), self.words.weight, self.word_bias)
        word_loss = F.cross_entropy(logits.flatten(0, 1), answers.flatten())
        return word_loss + F.cross_entropy(self.next_sentence(x[:, 0]), is_next)


def data(config: Config, samples: int, generator: torch.Generator) -> Batch:
    words = sentences(samples, config.tokens, config.vocabulary, generator)
    present = words != PADDING
    segments = (torch.arange(config.tokens) >= present.sum(1, keepdim=True) // 2) & present
    masked = torch.multinomial(present.float(), config.predictions, generator=generator).sort().values
    is_next = torch.randint(2, (samples,), generator=generator)
    return words.scatter(1, masked, MASK), segments.long(), masked, words.gather(1, masked), is_next


WORKLOAD = Workload(
    "BERT-base",
    Bert,
    data,
    partial(torch.optim.AdamW, lr=1e-4, eps=1e-6, weight_decay=0.01),
    published=Config(),
    small=Config(64, width=32, feed_forward=32, heads=2, layers=1, positions=16, tokens=16, predictions=3),
    batch_sizes={"small": (4,), "cpu": (2,), "gpu": (32, 64)},
)
