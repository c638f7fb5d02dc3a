"""Random functions for `torch.compile`, with sizes that change, gradients, and updates in place."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from devtools.fuzz.findings import Failure
from devtools.fuzz.programs import Program, grown
from devtools.fuzz.torch_trial import judge

_BOUND = "<None|None|None|1|2|7|-1|-3|-8|n-6|n//2|-(n//-3)|5-n|m|-m|m-4>"
_PART = f"[<|:,|...,>{_BOUND}:{_BOUND}:<1|1|1|2|3>]"
_TEMPLATES = [
    *[f"= <x>{_PART}"] * 6,
    *["= <x> <+|-|*> <y>"] * 4,
    f"= <x>{_PART} <+|*> <y>{_PART}",
    "= <x>[<|:,|...,><0|-1|-2|n-3|n//2|-m>]",
    "= <x> <*|+|/> <0.7|3|n|m|(n-4)*2+1|n**0.5>",
    "= <x>.<tanh|sigmoid|sin|abs|neg|relu|square|erf|floor|sign|clone|contiguous|detach|flatten>()",
    "= F.<gelu|silu|softplus|elu|hardswish|mish|logsigmoid>(<x>)",
    "= <x>.<sum|mean|amax|amin|logsumexp|var|prod>(<d>, keepdim=<True|False>)",
    "= (<x> * <0.7|1e4|3e9>).<logsumexp|amax>(<d>, keepdim=True) * <1e-4|1e-9>",
    "= <x>.<softmax|log_softmax|cumsum|flip|unsqueeze|squeeze|argmax>(<d>) * 1.0",
    "= <x>.<max|min|sort>(<d>).values",
    "= F.layer_norm(<x>, <x>.shape[-1:])",
    "= <x>.transpose(<d>, <0|-1>)",
    "= <x>.reshape(<-1,n|m,-1|2,-1>)",
    "= torch.<cat|stack>([<x>, <y>], <d>)",
    f"= torch.cat([<x>, <y>], <d>){_PART}",
    "= F.pad(<x>, (<0|1|-1|-n%4|m-n>, <0|2|-2|-n%3|8-n>), <'constant'|'constant'|'replicate'|'circular'>)",
    "= <x>.roll(<1|-2|n//2|m>, <d>)",
    "= <x>.<chunk|split|tensor_split>(<2|3>, <d>)[<0|-1>]",
    "= <x>.unfold(<d>, <2|3>, <1|2>)",
    "= <x>.narrow(<d>, <0|1|-2>, <1|2>)",
    "= <x>.<repeat|expand>(<2|m>, *[<1|-1>] * <x>.ndim)",
    "= <x>.repeat_interleave(2, <d>)",
    "= <x>.<tril|triu|diagonal>(<0|1|-2|n-m>)",
    "= <x> @ <y><|.mT>",
    "= torch.where(<x> > <0|0.5>, <x>, <y>)",
    "= torch.<maximum|minimum>(<x>, <y>)",
    "= <x> + torch.arange(<x>.shape[-1]) <%|//|*> <2|-3|m>",
    "= <x>.index_select(<d>, torch.arange(<3|m>) % <x>.shape[<d>])",
    "= <x>[<|...,>-torch.arange(<2|n>) % -2]",
    "= F.scaled_dot_product_attention(*[<x>.reshape(1, 1, -1, <x>.shape[-1])] * 3, is_causal=<True|False>)",
    "= F.<max|avg>_pool1d(<x>, <2|3>, <1|2>, <0|1>, ceil_mode=<True|False>)",
    "= F.interpolate(<x>, scale_factor=<2|0.5|1.5>, mode=<'nearest'|'linear'>)",
    *[f"<x>{_PART} <=|=|+=|*=> <2|0.5>"] * 2,
    f"<x>{_PART} <=|+=> <y><|.mean()|.sum(0)> * 2",
    f"<x>{_PART}.<zero_|tanh_|neg_>()",
    "<x>.<add_|mul_|copy_>(<y> + 1)",
    "<x>.masked_fill_(<y> > 0, 3)",
]
_NAMES = {"torch": torch, "F": torch.nn.functional}


@dataclass(frozen=True)
class TorchCase:
    program: Program
    dynamic: bool | None
    gradients: bool
    seed: int

    @staticmethod
    def drawn(seed: int) -> TorchCase:
        draw = random.Random(seed)
        shapes: list[list[Any]] = [
            [*draw.choices(["b", "b", 3, "m", "n"], k=draw.randint(0, 2)), last]
            for last in ("n", "m", draw.choice("nm"))
        ]
        sizes = [{name: draw.choice([1, 2, 3, 4, 5, 6, 7, 9, 12, 19]) for name in "bnm"} for _ in range(4)]
        start = Program(shapes, sizes, ["n, m = x0.shape[-1], x1.shape[-1]"])
        case = TorchCase(start, draw.choice([True, True, None, False]), draw.random() < 0.5, seed)
        case = replace(case, program=replace(start, sizes=sizes[: 1 if case.dynamic is False else 4]))
        return replace(
            case, program=grown(draw, case.program, _TEMPLATES, lambda p: replace(case, program=p)._runs())
        )

    def attempt(self) -> str | Failure:
        return judge(self.program.function(_NAMES), self._calls(), self.dynamic)

    def smaller(self) -> Iterator[TorchCase]:
        yield from (replace(self, program=program) for program in self.program.smaller())
        if self.gradients:
            yield replace(self, gradients=False)

    def _calls(self) -> list[Any]:
        generator = torch.Generator().manual_seed(self.seed)

        def tensor(number: int, shape: list[int]) -> torch.Tensor:
            """The last one is never trained, so that it can be updated, and lies transposed."""
            if number == 2:
                return torch.randn(shape[::-1], generator=generator).permute(*reversed(range(len(shape))))
            return torch.randn(shape, generator=generator).requires_grad_(self.gradients)

        return [([tensor(*pair) for pair in enumerate(shapes)], {}) for shapes in self.program.calls()]

    def _runs(self) -> bool:
        try:
            results = [self.program.function(_NAMES)(*inputs) for inputs, _ in self._calls()]
            if tracked := [y.sum() for each in results for y in each if y.requires_grad]:
                torch.autograd.backward(tracked)
        except (RuntimeError, ValueError, IndexError, TypeError, NotImplementedError, ZeroDivisionError):
            return False
        return any(each[-1].numel() for each in results) and all(
            y.numel() < 50_000 for each in results for y in each
        )

    def __str__(self) -> str:
        return f"# dynamic={self.dynamic}, gradients={self.gradients}\n{self.program}"
