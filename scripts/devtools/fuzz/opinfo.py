"""PyTorch's own samples for each of its operators, from the installed package."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database

from devtools.fuzz.findings import UNTESTED, Failure
from devtools.fuzz.torch_trial import judge

OPERATORS = {op.full_name: op for op in database.op_db}
_OTHER_TYPES = ("bfloat16", "float16", "float64", "int64", "int32", "int8", "uint8", "bool")
# Its samples of random operators set the seed, which `torch.compile` cannot trace.
database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)


@dataclass(frozen=True)
class Sample:
    operator: str
    dtype: str
    number: int
    dynamic: bool

    def __str__(self) -> str:
        return f"{self.operator} {self.dtype} {self.number}" + " dynamic" * self.dynamic


def samples_of(operator: str, count: int, seed: int) -> Iterator[Sample]:
    """Up to `count` in float32, and as many in the other types together. A quarter have dynamic shapes."""
    draw = random.Random(f"{seed} {operator}")
    supported = {str(dtype).removeprefix("torch.") for dtype in OPERATORS[operator].supported_dtypes("cpu")}
    others = [dtype for dtype in _OTHER_TYPES if dtype in supported]
    shares = dict.fromkeys(draw.sample(others, min(count, len(others))), 1)
    for dtype, share in (({"float32": count} if "float32" in supported else {}) | shares).items():
        total = len(_inputs(operator, dtype))
        draw = random.Random(f"{seed} {operator} {dtype}")
        for number in draw.sample(range(total), min(share, total)):
            yield Sample(operator, dtype, number, draw.random() < 0.25)


def attempt(sample: Sample) -> str | Failure:
    operator, given = OPERATORS[sample.operator], _inputs(sample.operator, sample.dtype)[sample.number]
    if operator.has_nondeterministic_output or "empty" in operator.name:  # they return what was in memory
        return UNTESTED
    return judge(operator.get_op(), [((given.input, *given.args), given.kwargs)], sample.dynamic)


@functools.lru_cache(16)
def _inputs(name: str, dtype: str) -> list[Any]:
    operator, element = OPERATORS[name], getattr(torch, dtype)
    gradients = operator.supports_autograd and element in operator.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    return list(operator.sample_inputs("cpu", element, requires_grad=gradients and element.is_floating_point))
