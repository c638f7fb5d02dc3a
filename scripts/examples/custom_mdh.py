"""An operator in MDH notation: squared distances, stitched with the softmax that follows."""

import numpy as np
from tvm import relax

import apollo_tvm

distances = apollo_tvm.md_hom(
    lambda point, centre: (point - centre) * (point - centre),
    combine=("++", "++", "+"),
    inp_view=(lambda i, j, k: (i, k), lambda i, j, k: (j, k)),
    out_view=lambda i, j, k: (i, j),
    name="distances",
)

points = relax.Var("points", relax.TensorType((2000, 48), "float32"))
centres = relax.Var("centres", relax.TensorType((50, 48), "float32"))
builder = relax.BlockBuilder()
with builder.function("main", [points, centres]):
    builder.emit_func_output(
        relax.op.nn.softmax(relax.op.negative(builder.emit_te(distances, points, centres)))
    )

model = apollo_tvm.compile(builder.get())
print(
    "kernels:", len(model.plan.kernels), "of which the first starts with", model.plan.kernels[0].stages[0].mdh
)

p, c = (np.random.default_rng(rows).normal(0, 0.2, (rows, 48)) for rows in (2000, 50))
weights = np.exp(-((p[:, None] - c) ** 2).sum(2))
result = model(p.astype("float32"), c.astype("float32"))
np.testing.assert_allclose(result, weights / weights.sum(1, keepdims=True), rtol=1e-4)
