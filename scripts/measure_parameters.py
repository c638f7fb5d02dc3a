"""Time three modules through TVM's virtual machine, with their weights as constants and as parameters."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tvm
import typer
from tvm import relax, te
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.cost.timer import side_by_side

Weight = Callable[..., relax.Expr]
"""Of a shape, and perhaps a dtype."""
Network = Callable[[relax.BlockBuilder, relax.Expr, Weight], relax.Expr]


def resnet18(_: relax.BlockBuilder, x: relax.Expr, weight: Weight) -> relax.Expr:
    def normed(x: relax.Expr, given: int, made: int, taps: int, stride: int) -> relax.Expr:
        y = R.nn.conv2d(x, weight([made, given, taps, taps]), stride, taps // 2)
        return R.nn.batch_norm(y, *(weight([made]) for _ in range(4)), 1, training=False)[0]

    x, given = R.nn.max_pool2d(R.nn.relu(normed(x, 3, 64, 7, 2)), 3, 2, 1), 64
    for made in (64, 64, 128, 128, 256, 256, 512, 512):
        y = normed(R.nn.relu(normed(x, given, made, 3, made // given)), made, made, 3, 1)
        x, given = R.nn.relu(y + (x if given == made else normed(x, given, made, 1, 2))), made
    return R.linear(R.mean(x, [2, 3]), weight([1000, 512]), weight([1000]))


def llama(_: relax.BlockBuilder, x: relax.Expr, weight: Weight) -> relax.Expr:
    """Four layers of width 512 on 32 tokens, without the rotation, which has no weights."""
    for _layer in range(4):
        y = R.nn.rms_norm(x, weight([512]))
        heads = [R.reshape(R.linear(y, weight([512, 512])), [1, 32, 8, 64]) for _ in "qkv"]
        x += R.linear(R.reshape(R.nn.attention(*heads, causal_mask="TopLeft"), [32, 512]), weight([512, 512]))
        y = R.nn.rms_norm(x, weight([512]))
        gate, up = (R.linear(y, weight([1408, 512])) for _ in range(2))
        x += R.linear(R.nn.silu(gate) * up, weight([512, 1408]))
    return R.linear(R.nn.rms_norm(x, weight([512])), weight([4096, 512]))


def four_bits(builder: relax.BlockBuilder, x: relax.Expr, weight: Weight) -> relax.Expr:
    def product(x: te.Tensor, levels: te.Tensor, scales: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, 4096), "k")

        def element(i: Any, j: Any) -> Any:
            level = (levels[j, k // 2].astype("int32") >> (k % 2 * 4).astype("int32")) & 15
            return te.sum(x[i, k] * ((level - 8).astype("float32") * scales[j, k // 32]), k)

        return te.compute([1, 4096], element, "product")

    return builder.emit_te(product, x, weight([4096, 2048], "uint8"), weight([4096, 128]))


NETWORKS: dict[str, tuple[Network, list[int]]] = {
    "ResNet-18": (resnet18, [1, 3, 224, 224]),
    "a small Llama": (llama, [32, 512]),
    "a 4-bit product in TE": (four_bits, [1, 4096]),
}


def module_of(network: Network, shape: list[int]) -> tuple[tvm.IRModule, dict[relax.Var, Any]]:
    """With the value of each parameter."""
    random, values = np.random.default_rng(0), dict[relax.Var, Any]()

    def parameter(shape: list[int], dtype: str = "float32") -> relax.Var:
        array: np.ndarray = random.uniform(0.5, 1, shape)
        if dtype == "uint8":
            array = random.integers(0, 256, shape)
        elif shape[1:]:
            array = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        variable = relax.Var(f"p{len(values)}", relax.TensorType(shape, dtype))
        values[variable] = tvm.runtime.tensor(array.astype(dtype))
        return variable

    builder = relax.BlockBuilder()
    with builder.function("main", attrs={"num_input": 1}):
        with builder.dataflow():
            result = builder.emit_output(network(builder, parameter(shape), parameter))
        builder.emit_func_output(result, list(values))
    return builder.get(), values


def machine(module: tvm.IRModule) -> relax.VirtualMachine:
    return relax.VirtualMachine(tvm.compile(module, "llvm", relax_pipeline=apollo_tvm.pipeline()), tvm.cpu())


def main(seconds: float = 5) -> None:
    for name, (network, shape) in NETWORKS.items():
        module, values = module_of(network, shape)
        (_, x), *weights = values.items()
        given = [value for _, value in weights]
        lifted = machine(relax.transform.LiftTransformParams()(module))
        calls = [
            partial(machine(relax.transform.BindParams("main", dict(weights))(module))["main"], x),
            partial(lifted["main"], x, *lifted["main_transform_params"](given)),
            partial(machine(module)["main"], x, *given),
        ]
        wanted, *others = (call().numpy() for call in calls)
        for got in others:
            np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())
        constants, prepared, plain = side_by_side(calls, seconds)
        ratios = f"{prepared / constants:.2f}× that when prepared, and {plain / constants:.2f}× when not"
        typer.echo(f"{name}: {constants * 1e3:.3g} ms with constants; parameters take {ratios}")


if __name__ == "__main__":
    typer.run(main)
