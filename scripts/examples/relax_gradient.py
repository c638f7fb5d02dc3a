"""Train a small classifier of tokens: TVM differentiates it, and Apollo compiles the result."""

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op as R

import apollo_tvm

BATCH, TOKENS, WIDTH, CLASSES = 64, 40, 16, 5

tokens, labels = (relax.Var(name, relax.TensorType([BATCH], "int64")) for name in ("tokens", "labels"))
table = relax.Var("table", relax.TensorType([TOKENS, WIDTH], "float32"))
head = relax.Var("head", relax.TensorType([WIDTH, CLASSES], "float32"))
builder = relax.BlockBuilder()
with builder.function("loss", [tokens, labels, table, head]):
    with builder.dataflow():
        scores = R.matmul(R.tanh(R.take(table, tokens, axis=0)), head)
        loss = builder.emit_output(R.nn.nll_loss(R.nn.log_softmax(scores), labels))
    builder.emit_func_output(loss)
module = relax.transform.Gradient("loss", require_grads=[table, head])(builder.get())

target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
executable = tvm.compile(module, target, relax_pipeline=apollo_tvm.pipeline(target))
loss_and_gradients = relax.VirtualMachine(executable, tvm.cpu())["loss_adjoint"]

random = np.random.default_rng(0)
weights = [random.normal(0, 0.3, shape).astype("float32") for shape in [(TOKENS, WIDTH), (WIDTH, CLASSES)]]
losses = []
for _ in range(100):
    batch = random.integers(TOKENS, size=BATCH)
    value, gradients = loss_and_gradients(*map(tvm.runtime.tensor, [batch, batch % CLASSES, *weights]))
    weights = [weight - gradient.numpy() for weight, gradient in zip(weights, gradients, strict=True)]
    losses.append(float(value.numpy()))

print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 10
