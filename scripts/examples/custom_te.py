"""A TE compute of your own fuses and stitches like a built-in operator, with no registration."""

import numpy as np
from tvm import relax, te

import apollo_tvm


def unit_length(x: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, x.shape[1]))
    squares = te.compute((x.shape[0],), lambda i: te.sum(x[i, k] * x[i, k], k), "squares")
    return te.compute(x.shape, lambda i, j: x[i, j] / te.sqrt(squares[i]), "scaled")


x = relax.Var("x", relax.TensorType((1000, 300), "float32"))
builder = relax.BlockBuilder()
with builder.function("main", [x]):
    builder.emit_func_output(
        relax.op.nn.softmax(builder.emit_te(unit_length, builder.emit(relax.op.tanh(x))))
    )

model = apollo_tvm.compile(builder.get())
(kernel,) = model.plan.kernels
print("one kernel:", ", ".join(operator.op for operator in kernel.operators))

data = np.random.default_rng(0).normal(size=(1000, 300))
weights = np.exp(np.tanh(data) / np.linalg.norm(np.tanh(data), axis=1, keepdims=True))
np.testing.assert_allclose(model(data.astype("float32")), weights / weights.sum(1, keepdims=True), rtol=1e-5)
