"""Train a PyTorch model with its forward pass, backward pass and optimizer step compiled by Apollo."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 128), nn.LayerNorm(128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


@torch.compile(backend="apollo")
def loss_of(points: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(points), labels)


update = torch.compile(optimizer.step, backend="apollo")

for step in range(101):
    points = torch.randn(256, 32)
    optimizer.zero_grad()
    loss = loss_of(points, points[:, :4].argmax(1))
    loss.backward()
    update()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

assert loss.item() < 0.3
