"""Networks that predict at every position: segmenting, detecting, upscaling and denoising."""

from __future__ import annotations

from typing import Any

import torch
from onnx.reference.ops.op_non_max_suppression import NonMaxSuppression
from torch import Tensor, nn
from torch.nn import functional as F

from devtools.zoo.network import (
    BATCH,
    IMAGE,
    IMAGE_SIZES,
    SQUARE_IMAGE,
    Network,
    Port,
    convolution,
    encoder,
    published,
)


def _resized(x: Tensor, like: Tensor, mode: str = "bilinear") -> Tensor:
    return F.interpolate(x, like.shape[2:], mode=mode)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._double(*each) for each in ((3, 16), (16, 32), (32, 64)))
        self.up = nn.ModuleList(self._double(*each) for each in ((96, 32), (48, 16)))
        self.head = nn.Conv2d(16, 2, 1)

    @staticmethod
    def _double(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(convolution(inputs, outputs), convolution(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, _resized(x, skip)], 1))
        return self.head(x)


class DeepLab(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(*(convolution(a, b, stride=2) for a, b in ((3, 32), (32, 64), (64, 128))))
        self.rates = nn.ModuleList(
            [convolution(128, 64, 1), *(convolution(128, 64, dilation=n) for n in (3, 6, 9))]
        )
        self.whole = nn.Conv2d(128, 64, 1)
        self.head = nn.Sequential(convolution(320, 64, 1), nn.Conv2d(64, 21, 1))

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        whole = _resized(self.whole(F.adaptive_avg_pool2d(x, 1)).relu(), x)
        return _resized(self.head(torch.cat([*(each(x) for each in self.rates), whole], 1)), image)


class Detector(nn.Module):
    """A feature pyramid, with a box for each position. It ends in its best scores."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(convolution(3, 16, stride=2), convolution(16, 32, stride=2))
        self.stages = nn.ModuleList(convolution(n, 2 * n, stride=2) for n in (32, 64, 128))
        self.sides = nn.ModuleList(nn.Conv2d(n, 64, 1) for n in (64, 128, 256))
        self.head = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.SiLU(), nn.Conv2d(64, 4 + 20, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = self.candidates(x)
        return boxes, scores.amax(2).sigmoid().topk(20).values

    def candidates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, levels = self.stem(x), []
        for stage, side in zip(self.stages, self.sides, strict=True):
            levels.append(side(x := stage(x)))
        for n in (1, 0):
            levels[n] = levels[n] + _resized(levels[n + 1], levels[n], "nearest")
        found = torch.cat([self.head(each).flatten(2) for each in levels], 2).transpose(1, 2)
        return found[..., :4].sigmoid(), found[..., 4:]


class _Suppression(torch.autograd.Function):
    """As detectors' export scripts write it: a function of their own, which stands for ONNX's operator."""

    @staticmethod
    def forward(_: object, boxes: Tensor, scores: Tensor) -> Tensor:
        limits = _Suppression._limits()
        chosen = NonMaxSuppression.eval(
            boxes.numpy(), scores.numpy(), *(x.numpy() for x in limits), center_point_box=1
        )
        return torch.from_numpy(chosen)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any) -> Any:
        limits = (graph.op("Constant", value_t=each) for each in _Suppression._limits())
        return graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)

    @staticmethod
    def _limits() -> list[Tensor]:
        return [torch.tensor([each]) for each in (20, 0.45, 0.6)]  # boxes for a class, overlap, and score


class SuppressingDetector(Detector):
    """It gives each class's count and the boxes' sum, which do not depend on the order of near ties."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = self.candidates(x)
        image, kind, box = torch.compiler.disable(_Suppression.apply)(
            boxes, scores.sigmoid().transpose(1, 2)
        ).unbind(1)
        return (kind[:, None] == torch.arange(20)).sum(0), boxes[image, box].sum(0)


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, *body, self.last = (
            nn.Conv2d(a, b, 3, padding=1) for a, b in ((3, 48), *[(48, 48)] * 4, (48, 12))
        )
        self.body = nn.ModuleList(body)

    def forward(self, image: Tensor) -> Tensor:
        x = self.first(image)
        for n in (0, 2):
            x = x + self.body[n + 1](F.leaky_relu(self.body[n](x), 0.2))
        return F.pixel_shuffle(self.last(x), 2) + F.interpolate(image, scale_factor=2, mode="bicubic")


class DiffusionBlock(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(32, width) for _ in range(3))
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(3))
        self.time, self.qkv, self.out = (
            nn.Linear(64, width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.convolutions[0](F.silu(self.norms[0](x))) + self.time(F.silu(time))[..., None, None]
        x = x + self.convolutions[1](F.silu(self.norms[1](h)))
        q, k, v = (
            self.qkv(self.norms[2](x).flatten(2).transpose(1, 2))
            .unflatten(2, (3, 4, -1))
            .permute(2, 0, 3, 1, 4)
        )
        mixed = self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return self.convolutions[2](F.interpolate(x + mixed.transpose(1, 2).reshape(x.shape), scale_factor=2))


class StyleTransfer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [
            nn.Conv2d(3, 16, 7, padding=3, padding_mode="reflect"),
            nn.Conv2d(16, 32, 3, 2, 1),
            nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect"),
            nn.ConvTranspose2d(32, 16, 3, 2, 1, 1),
        ]
        normed = (
            nn.Sequential(each, nn.InstanceNorm2d(each.out_channels, affine=True), nn.ReLU())
            for each in layers
        )
        self.layers = nn.Sequential(*normed, nn.Conv2d(16, 3, 3, padding=1), nn.Tanh())

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


_HALF = {**BATCH, "height": (48, 112, 16), "width": (64, 128, 24)}
_LATENT = [Port("x", ["batch", 128, "height", "width"]), Port("time", ["batch", 64])]
_RESNET = {
    "model_type": "resnet",
    "depths": [1] * 4,
    "layer_type": "basic",
    "hidden_sizes": [32, 64, 128, 256],
    "out_indices": [4],
}
NETWORKS = [
    published(
        "segformer",
        "SegformerForSemanticSegmentation",
        IMAGE,
        IMAGE_SIZES,
        ["logits"],
        depths=[1] * 4,
        num_labels=19,
    ),
    Network("u-net", UNet, IMAGE, _HALF),
    published(
        "dpt",
        "DPTForDepthEstimation",
        SQUARE_IMAGE,
        BATCH,
        ["predicted_depth"],
        image_size=224,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[24, 48, 96, 192],
        fusion_hidden_size=32,
        **encoder(192, 4),
    ),
    published(
        "detr",
        "DetrForObjectDetection",
        IMAGE,
        IMAGE_SIZES,
        ["logits", "pred_boxes"],
        backbone_config=_RESNET,
        encoder_layers=1,
        decoder_layers=1,
    ),
    Network("style-transfer", StyleTransfer, IMAGE, _HALF),
    Network("detector", Detector, IMAGE, IMAGE_SIZES),
    Network("upscaler", Upscaler, IMAGE, _HALF),
    Network(
        "diffusion-block", DiffusionBlock, _LATENT, {**BATCH, "height": (8, 32, 4), "width": (12, 24, 6)}
    ),
    published(
        "yolos", "YolosForObjectDetection", IMAGE, IMAGE_SIZES, ["logits", "pred_boxes"], **encoder(192)
    ),
    Network("deeplab", DeepLab, IMAGE, IMAGE_SIZES),
]
