"""One network of the zoo: how to make it, and the sizes at which it is traced and run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

Arrays = dict[str, np.ndarray]
Sizes = Mapping[str, tuple[int, int, int]]
"""For each open dimension, its value at each `Use`."""


class Use(IntEnum):
    TRACED = 0
    TIMED = 1
    SMALLEST = 2


@dataclass(frozen=True)
class Port:
    """An input. A dimension is a number, or the name of an open one."""

    name: str
    shape: Sequence[int | str]
    values: Callable[[np.random.Generator, Sequence[int], Mapping[str, int]], np.ndarray] | None = None
    """By default normal, in float32."""


@dataclass(frozen=True)
class Network:
    name: str
    build: Callable[[], nn.Module]
    """Its module takes the inputs in order, and returns a tensor or a tuple of them."""
    ports: Sequence[Port]
    sizes: Sizes

    def inputs(self, use: Use) -> Arrays:
        random, sizes = np.random.default_rng(use), {name: each[use] for name, each in self.sizes.items()}
        shapes = [[sizes[n] if isinstance(n, str) else n for n in port.shape] for port in self.ports]
        return {
            port.name: port.values(random, shape, sizes)
            if port.values
            else random.standard_normal(shape, np.float32)
            for port, shape in zip(self.ports, shapes, strict=True)
        }

    def tensors(self, use: Use) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, self.inputs(use).values()))

    @property
    def open_axes(self) -> list[dict[int, str]]:
        return [{axis: n for axis, n in enumerate(port.shape) if isinstance(n, str)} for port in self.ports]

    def module(self) -> nn.Module:
        """The same in every process, with weights that keep the signal alive."""
        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        module = self.build().eval().requires_grad_(False)
        for name, weight in module.named_parameters():
            _draw(name.rpartition(".")[2], weight)
        for norm in (
            norms := [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        ):
            norm.train().momentum = 1
        if norms:
            module(*self.tensors(Use.TRACED))
        for norm in norms:
            norm.running_var.add_(
                norm.running_var.mean() / 10
            )  # or a nearly constant channel would amplify rounding
        return module.eval()


def _draw(name: str, weight: torch.Tensor) -> None:
    """Libraries start some scales at 0 or 1e-6, which would hide whole branches from the check."""
    if weight.ndim > 1 and "weight" in name and name != "weight_g":
        weight.normal_(0, math.prod(weight.shape[1:]) ** -0.5)
    elif "bias" in name:
        weight.normal_(0, 0.1)
    elif weight.ndim == 1 and any(part in name for part in ("weight", "scale", "lambda", "gamma")):
        weight.normal_(1, 0.1)


class _Published(nn.Module):
    def __init__(self, network: nn.Module, names: Sequence[str], results: Sequence[str]) -> None:
        super().__init__()
        self.network, self._names, self._results = network, names, results

    def forward(self, *tensors: torch.Tensor) -> Any:
        made = self.network(**dict(zip(self._names, tensors, strict=True)))
        return tuple(made[name] for name in self._results) if self._results else made


def published(
    name: str,
    kind: str,
    ports: Sequence[Port],
    sizes: Sizes,
    results: Sequence[str] = ("last_hidden_state",),
    **config: Any,
) -> Network:
    """One of `transformers`, by the name of its class, with some changes to its default configuration."""

    def build() -> nn.Module:
        architecture = getattr(transformers, kind)
        settings = architecture.config_class(**config)
        settings.use_cache = False
        return _Published(architecture(settings), [port.name for port in ports], results)

    return Network(name, build, ports, sizes)


def below(limit: int | str) -> Callable[..., np.ndarray]:
    """Integers that index a table, whose length may be an open dimension."""
    return lambda random, shape, sizes: random.integers(
        sizes[limit] if isinstance(limit, str) else limit, size=shape
    )


def convolution(inputs: int, outputs: int, size: int = 3, **options: Any) -> nn.Module:
    """With batch norm and ReLU, and padded to keep its image's size."""
    padding = size // 2 * options.get("dilation", 1)
    layer = nn.Conv2d(inputs, outputs, size, padding=padding, bias=False, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


BATCH: Sizes = {"batch": (2, 1, 1)}
IMAGE = [Port("pixel_values", ["batch", 3, "height", "width"])]
IMAGE_SIZES: Sizes = {**BATCH, "height": (128, 224, 64), "width": (160, 256, 64)}
SQUARE_IMAGE = [Port("pixel_values", ["batch", 3, 224, 224])]


def encoder(width: int = 384, layers: int = 2) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "intermediate_size": 4 * width,
    }
