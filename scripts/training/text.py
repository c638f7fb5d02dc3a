"""Synthetic sentences."""

import torch
from torch import Tensor

PADDING = 0
MASK = START = 1
FIRST_WORD = 2


def sentences(samples: int, tokens: int, vocabulary: int, generator: torch.Generator) -> Tensor:
    """Words with Zipf's frequencies; each sentence fills at least half of its row, then padding."""
    frequencies = 1 / torch.arange(1, vocabulary - FIRST_WORD + 1)
    words = torch.multinomial(frequencies, samples * tokens, replacement=True, generator=generator)
    lengths = torch.randint(tokens // 2, tokens + 1, (samples, 1), generator=generator)
    return (words.view(samples, tokens) + FIRST_WORD).masked_fill(torch.arange(tokens) >= lengths, PADDING)
