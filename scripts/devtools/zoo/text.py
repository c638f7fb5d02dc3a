"""Encoders and decoders of text. A batch's later texts are shorter, and masked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from devtools.zoo.network import BATCH, Network, Port, below, encoder, published

WORDS = 2000


def _mask(_: object, shape: Sequence[int], __: object) -> np.ndarray:
    batch, length = shape
    return (np.arange(length) < length - np.arange(batch)[:, None] * (length // 8)).astype(np.int64)


class Experts(nn.Module):
    """Each token goes to its best two of eight experts, whose weights it gathers."""

    def __init__(self, width: int = 128, hidden: int = 128) -> None:
        super().__init__()
        self.words, self.norm, self.router = (
            nn.Embedding(WORDS, width),
            nn.RMSNorm(width),
            nn.Linear(width, 8),
        )
        self.up, self.down = (
            nn.Parameter(torch.randn(8, a, b) * a**-0.5) for a, b in ((width, 2 * hidden), (hidden, width))
        )

    def forward(self, ids: Tensor) -> Tensor:
        x = self.norm(self.words(ids))
        scores, chosen = self.router(x).topk(2)
        gate, up = (x[..., None, None, :] @ self.up[chosen]).chunk(2, -1)
        return x + (
            ((F.silu(gate) * up) @ self.down[chosen]).squeeze(-2) * scores.softmax(-1)[..., None]
        ).sum(-2)


_IDS = Port("input_ids", ["batch", "length"], below(WORDS))
_SIZES = {"batch": (2, 4, 2), "length": (24, 100, 9)}
_TOKENS: dict[str, Any] = {"vocab_size": WORDS, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}


def _text(name: str, kind: str, **config: Any) -> Network:
    return published(
        name, kind, [_IDS, Port("attention_mask", _IDS.shape, _mask)], _SIZES, **_TOKENS, **config
    )


NETWORKS = [
    _text("mpnet", "MPNetModel", **encoder()),
    _text(
        "deberta",
        "DebertaV2Model",
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=256,
        **encoder(),
    ),
    _text("modernbert", "ModernBertModel", cls_token_id=3, sep_token_id=4, **encoder(layers=3)),
    _text("convbert", "ConvBertModel", embedding_size=384, **encoder()),
    _text("t5", "T5EncoderModel", num_layers=2, feed_forward_proj="gated-gelu"),
    Network("experts", Experts, [_IDS], _SIZES),
    published(
        "mamba",
        "MambaModel",
        [Port("input_ids", ["batch", 16], below(WORDS))],
        BATCH,
        hidden_size=256,
        num_hidden_layers=1,
        **_TOKENS,
    ),
    _text("roberta", "RobertaForSequenceClassification", results=["logits"], **encoder()),
    _text("bloom", "BloomModel", hidden_size=384, n_layer=2, n_head=6),
    _text("albert", "AlbertModel", **encoder()),
    _text("qwen3", "Qwen3ForCausalLM", results=["logits"], num_key_value_heads=2, head_dim=64, **encoder()),
    _text("gpt-neox", "GPTNeoXModel", **encoder()),
    _text("mobilebert", "MobileBertModel", num_hidden_layers=2),
    _text("squeezebert", "SqueezeBertModel", embedding_size=384, **encoder()),
    _text("gemma", "Gemma2Model", num_key_value_heads=2, head_dim=64, sliding_window=32, **encoder()),
]
