"""YOLO-v3: Darknet-53 and three detection heads, with SGD and momentum."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .workload import Batch, Workload

STRIDES = (32, 16, 8)
ANCHORS = (
    ((116, 90), (156, 198), (373, 326)),
    ((30, 61), (62, 45), (59, 119)),
    ((10, 13), (16, 30), (33, 23)),
)
"""Width and height for each head, in pixels of a 416-pixel image."""
IGNORED_OVERLAP = 0.5


@dataclass(frozen=True)
class Config:
    pixels: int = 416
    classes: int = 80
    boxes: int = 50
    widths: tuple[int, ...] = (32, 64, 128, 256, 512, 1024)
    blocks: tuple[int, ...] = (1, 2, 8, 8, 4)
    neck_pairs: int = 2


def anchors() -> Tensor:
    return torch.tensor(ANCHORS) / 416


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(0.1, inplace=True),
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(convolution(width, width // 2, 1), convolution(width // 2, width, 3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class Head(nn.Module):
    """Predicts at one scale, from the backbone's features and those of the coarser head, if any."""

    def __init__(self, config: Config, width: int, coarser: int | None) -> None:
        super().__init__()
        half = width // 2
        self.lateral = None
        if coarser:
            self.lateral = nn.Sequential(convolution(coarser // 2, half, 1), nn.Upsample(scale_factor=2))
        self.neck = nn.Sequential(convolution(width + half if coarser else width, half, 1))
        for _ in range(config.neck_pairs):
            self.neck.extend([convolution(half, width, 3), convolution(width, half, 1)])
        self.predict = nn.Sequential(
            convolution(half, width, 3), nn.Conv2d(width, 3 * (5 + config.classes), 1)
        )

    def forward(self, x: Tensor, route: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.lateral is not None:
            x = torch.cat([self.lateral(route), x], 1)
        route = self.neck(x)
        return self.predict(route).unflatten(1, (3, -1)).permute(0, 1, 3, 4, 2), route


def overlap(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of boxes given as centre and size."""
    low = torch.maximum(a[..., :2] - a[..., 2:] / 2, b[..., :2] - b[..., 2:] / 2)
    high = torch.minimum(a[..., :2] + a[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2)
    sides = (high - low).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - shared + 1e-9)


def head_loss(raw: Tensor, target: Tensor, boxes: Tensor, priors: Tensor) -> Tensor:
    """`raw` and `target` are [sample, anchor, row, column, (x, y, width, height, object, *classes)]."""
    cells = raw.shape[2]
    with torch.no_grad():
        steps = torch.arange(cells, device=raw.device)
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
        centres = (raw[..., :2].sigmoid() + grid) / cells
        predicted = torch.cat([centres, raw[..., 2:4].exp() * priors[:, None, None]], -1)
        best = overlap(predicted[..., None, :], boxes[:, None, None, None]).amax(-1, keepdim=True)

    entropy = partial(F.binary_cross_entropy_with_logits, reduction="none")
    present = target[..., 4:5]
    area = (target[..., 2:4].exp() * priors[:, None, None]).prod(-1, keepdim=True)
    position = entropy(raw[..., :2], target[..., :2]) + 0.5 * (raw[..., 2:4] - target[..., 2:4]).square()
    # A prediction that covers an object without being responsible for it is not penalised.
    counted = present + (1 - present) * (best < IGNORED_OVERLAP)
    return (
        (present * (2 - area) * position).sum()
        + (counted * entropy(raw[..., 4:5], present)).sum()
        + (present * entropy(raw[..., 5:], target[..., 5:])).sum()
    )


class Yolo(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        widths = config.widths
        self.stem = convolution(3, widths[0], 3)
        self.stages = nn.ModuleList(
            nn.Sequential(convolution(inputs, width, 3, 2), *(Residual(width) for _ in range(blocks)))
            for inputs, width, blocks in zip(widths[:-1], widths[1:], config.blocks, strict=True)
        )
        self.heads = nn.ModuleList(
            Head(config, width, coarser)
            for width, coarser in ((widths[5], None), (widths[4], widths[5]), (widths[3], widths[4]))
        )
        self.register_buffer("anchors", anchors())

    def forward(self, images: Tensor, boxes: Tensor, *targets: Tensor) -> Tensor:
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        route, losses = None, []
        for scale, head in enumerate(self.heads):
            raw, route = head(features[-1 - scale], route)
            losses.append(head_loss(raw, targets[scale], boxes, self.anchors[scale]))
        return sum(losses) / images.shape[0]


def data(config: Config, samples: int, generator: torch.Generator) -> Batch:
    """Images, their boxes (padded with empty ones), and each head's targets, as a data loader makes them."""
    images = torch.randn(samples, 3, config.pixels, config.pixels, generator=generator)
    boxes = torch.zeros(samples, config.boxes, 4)
    grids = [config.pixels // stride for stride in STRIDES]
    targets = [torch.zeros(samples, 3, cells, cells, 5 + config.classes) for cells in grids]
    priors = anchors()
    for sample in range(samples):
        for index in range(int(torch.randint(1, config.boxes + 1, (), generator=generator))):
            size = (
                0.9 * 0.03 ** torch.rand(1, generator=generator) * 0.5 ** torch.rand(2, generator=generator)
            )
            centre = size / 2 + (1 - size) * torch.rand(2, generator=generator)
            boxes[sample, index] = torch.cat([centre, size])
            scale, anchor = divmod(int(overlap(F.pad(size, (2, 0)), F.pad(priors, (2, 0))).argmax()), 3)
            place = centre * grids[scale]
            label = F.one_hot(torch.randint(config.classes, (), generator=generator), config.classes)
            targets[scale][sample, anchor, int(place[1]), int(place[0])] = torch.cat(
                [place.frac(), (size / priors[scale, anchor]).log(), torch.ones(1), label]
            )
    return images, boxes, *targets


WORKLOAD = Workload(
    "YOLO-v3",
    Yolo,
    data,
    # The rate is that of the warm-up: the loss is a sum over ten thousand boxes.
    partial(torch.optim.SGD, lr=1e-5, momentum=0.9, weight_decay=5e-4),
    published=Config(),
    small=Config(pixels=64, classes=3, boxes=4, widths=(8,) * 6, blocks=(0, 0, 0, 0, 1), neck_pairs=0),
    batch_sizes={"small": (4,), "cpu": (1,), "gpu": (4, 8)},
)
