"""Networks that hear or make sound."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from devtools.zoo.network import BATCH, Network, Port, encoder, published


class SpeakerEmbedder(nn.Module):
    """Dilated convolutions along time, and statistics under learned weights."""

    def __init__(self) -> None:
        super().__init__()
        shapes = (80, 256, 5, 1), (256, 256, 3, 2), (256, 256, 3, 3), (256, 512, 1, 1)
        layers = (
            nn.Sequential(nn.Conv1d(a, b, n, dilation=d), nn.ReLU(), nn.BatchNorm1d(b))
            for a, b, n, d in shapes
        )
        self.frames, self.out = nn.Sequential(*layers), nn.Linear(1024, 192)
        self.weigh = nn.Sequential(nn.Conv1d(512, 64, 1), nn.Tanh(), nn.Conv1d(64, 512, 1), nn.Softmax(2))

    def forward(self, features: Tensor) -> Tensor:
        weights = self.weigh(x := self.frames(features))
        mean = (weights * x).sum(2)
        return self.out(torch.cat([mean, ((weights * x * x).sum(2) - mean * mean).clamp(min=1e-2).sqrt()], 1))


_WAVE, _SAMPLES = [Port("input_values", ["batch", "samples"])], {**BATCH, "samples": (8000, 48000, 1700)}
_FRAMES = {**BATCH, "frames": (40, 300, 20)}
_FRONT: dict[str, Any] = {"conv_dim": [128] * 7, **encoder(256)}
NETWORKS = [
    published("wav2vec2", "Wav2Vec2ForCTC", _WAVE, _SAMPLES, ["logits"], **_FRONT),
    published("conformer", "Wav2Vec2ConformerModel", _WAVE, _SAMPLES, **_FRONT),
    published(
        "whisper-encoder",
        "WhisperForAudioClassification",
        [Port("input_features", ["batch", 80, 1000])],
        BATCH,
        ["logits"],
        encoder_layers=2,
        max_source_positions=500,
    ),
    published(
        "vocoder",
        "SpeechT5HifiGan",
        [Port("spectrogram", ["batch", "frames", 80])],
        {**BATCH, "frames": (20, 60, 3)},
        [],
        upsample_initial_channel=128,
        resblock_kernel_sizes=[3, 7],
        resblock_dilation_sizes=[[1, 3]] * 2,
    ),
    published("wavlm", "WavLMModel", _WAVE, _SAMPLES, **_FRONT),
    Network("speaker-embedder", SpeakerEmbedder, [Port("features", ["batch", 80, "frames"])], _FRAMES),
]
