"""A recommender, text recognition, graphs, point clouds, time series and tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from devtools.zoo.dense import SuppressingDetector
from devtools.zoo.network import BATCH, IMAGE, IMAGE_SIZES, Network, Port, below, convolution, published


def _layers(*widths: int) -> nn.Module:
    return nn.Sequential(
        *(each for pair in zip(widths, widths[1:], strict=False) for each in (nn.Linear(*pair), nn.ReLU()))
    )


def _starts(random: np.random.Generator, shape: Sequence[int], sizes: Mapping[str, int]) -> np.ndarray:
    return np.sort(random.integers(sizes["items"], size=shape)) * (np.arange(shape[0]) > 0)


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fields, self.history = nn.Embedding(20000, 32), nn.EmbeddingBag(20000, 32)
        self.bottom, self.top = (
            _layers(13, 128, 32),
            nn.Sequential(_layers(32 + 14 * 14, 256, 64), nn.Linear(64, 1)),
        )

    def forward(self, numbers: Tensor, fields: Tensor, items: Tensor, starts: Tensor) -> Tensor:
        x = self.bottom(numbers)
        every = torch.cat([x[:, None], self.fields(fields), self.history(items, starts)[:, None]], 1)
        return self.top(torch.cat([x, (every @ every.transpose(1, 2)).flatten(1)], 1)).sigmoid()


class TextReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pooled = (
            nn.Sequential(convolution(a, b), nn.MaxPool2d((2, n)))
            for a, b, n in ((1, 32, 2), (32, 64, 2), (64, 128, 1))
        )
        self.look, self.out = nn.Sequential(*pooled), nn.Linear(256, 97)
        self.read = nn.LSTM(512, 128, batch_first=True, bidirectional=True)

    def forward(self, line: Tensor) -> Tensor:
        return self.out(self.read(self.look(line).flatten(1, 2).transpose(1, 2))[0]).log_softmax(2)


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.messages, self.updates = (nn.ModuleList(nn.Linear(n, 64) for _ in range(2)) for n in (64, 128))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for message, update in zip(self.messages, self.updates, strict=True):
            sent = message(x)[edges[0]]
            got = torch.zeros_like(x).scatter_add(0, edges[1][:, None].expand_as(sent), sent)
            x = F.normalize(update(torch.cat([x, got], 1)).relu())
        return x


class PointNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.local, self.wide, self.head = _layers(3, 64, 64), _layers(64, 128, 512), _layers(576, 128, 13)

    def forward(self, points: Tensor) -> Tensor:
        whole = self.wide(x := self.local(points)).amax(1, keepdim=True)
        return self.head(torch.cat([x, whole.expand(-1, x.shape[1], -1)], 2))


class WaveNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.mixes = nn.Conv1d(8, 64, 1), nn.ModuleList(nn.Conv1d(64, 64, 1) for _ in range(4))
        self.gates = nn.ModuleList(nn.Conv1d(64, 128, 2, dilation=1 << n) for n in range(4))

    def forward(self, series: Tensor) -> Tensor:
        x = self.first(series)
        for n, (gates, mix) in enumerate(zip(self.gates, self.mixes, strict=True)):
            a, b = gates(F.pad(x, (1 << n, 0))).chunk(2, 1)
            x = x + mix(a.tanh() * b.sigmoid())
        return x


class Tabular(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        blocks = (
            nn.Sequential(nn.BatchNorm1d(192), nn.Linear(192, 768), nn.GLU(), nn.Linear(384, 192))
            for _ in range(3)
        )
        self.first, self.blocks, self.last = nn.Linear(54, 192), nn.ModuleList(blocks), nn.Linear(192, 7)

    def forward(self, rows: Tensor) -> Tensor:
        x = self.first(rows)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x).softmax(1)


_CLICKS = [
    Port("numbers", ["batch", 13]),
    Port("fields", ["batch", 12], below(20000)),
    Port("items", ["items"], below(20000)),
    Port("starts", ["batch"], _starts),
]
_GRAPH = [Port("x", ["nodes", 64]), Port("edges", [2, "edges"], below("nodes"))]
NETWORKS = [
    Network("recommender", Recommender, _CLICKS, {"batch": (5, 256, 3), "items": (40, 5000, 11)}),
    Network(
        "text-reader",
        TextReader,
        [Port("line", ["batch", 1, 32, "width"])],
        {**BATCH, "width": (64, 320, 16)},
    ),
    Network("graph-network", GraphNetwork, _GRAPH, {"nodes": (30, 5000, 9), "edges": (70, 40000, 20)}),
    Network(
        "pointnet", PointNet, [Port("points", ["batch", "points", 3])], {**BATCH, "points": (50, 2048, 9)}
    ),
    published(
        "patchtst",
        "PatchTSTForPrediction",
        [Port("past_values", ["batch", 256, 7])],
        {"batch": (2, 8, 1)},
        ["prediction_outputs"],
        num_input_channels=7,
        context_length=256,
        patch_length=16,
        patch_stride=8,
        num_hidden_layers=2,
    ),
    Network(
        "wavenet", WaveNet, [Port("series", ["batch", 8, "length"])], {**BATCH, "length": (50, 2000, 11)}
    ),
    Network("tabular", Tabular, [Port("rows", ["batch", 54])], {"batch": (9, 200, 1)}),
    Network("detector-nms", SuppressingDetector, IMAGE, IMAGE_SIZES),
]
