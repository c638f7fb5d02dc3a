"""Print the CUDA kernels and global-memory bytes of the twelve sub-graphs, beside stock TVM's."""

import rich

from apollo_tvm.targets import target_of
from apollo_tvm.targets.cuda.target import CudaTarget
from devtools.counts import counts_table

if __name__ == "__main__":
    rich.print(counts_table(target_of(CudaTarget.spec_of("sm_90a"))))
