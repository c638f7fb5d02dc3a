"""Apollo as the Relax pipeline of an ordinary TVM script."""

import numpy as np
import tvm
from tvm import relax

import apollo_tvm

x = relax.Var("x", relax.TensorType((64, 1000), "float32"))
builder = relax.BlockBuilder()
with builder.function("main", [x]):
    builder.emit_func_output(relax.op.nn.log_softmax(x))
module = builder.get()

target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
executable = tvm.compile(module, target, relax_pipeline=apollo_tvm.pipeline(target))

data = np.random.default_rng(0).normal(size=(64, 1000))
result = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(data.astype("float32")))
np.testing.assert_allclose(result.numpy(), data - np.log(np.exp(data).sum(1, keepdims=True)), rtol=1e-5)

plan = apollo_tvm.Plan.of(apollo_tvm.pipeline(target)(module))
print([kernel.form for kernel in plan.kernels])
