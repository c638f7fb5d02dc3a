"""Data-parallel training: Apollo compiles each process's graphs, and PyTorch averages the gradients.

    torchrun --standalone --nproc-per-node 2 scripts/examples/train_ddp.py

Without torchrun, one process trains on the whole of each batch, and ends with the same weights.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

cuda = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if cuda else "cpu")
if cuda:
    torch.cuda.set_device(device)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 4)
).to(device)
batches = torch.randn(20, 120, 32)

rank, processes, replica = 0, 1, model
if dist.is_torchelastic_launched():
    dist.init_process_group("nccl" if cuda else "gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    replica = nn.parallel.DistributedDataParallel(model)

optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
forward = torch.compile(replica, backend="apollo")
update = torch.compile(optimizer.step, backend="apollo")

for step, batch in enumerate(batches):
    points = batch[rank::processes].to(device)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(forward(points), points[:, :4].argmax(1))
    loss.backward()
    update()
    if rank == 0 and step % 5 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

if dist.is_initialized():
    dist.destroy_process_group()
