"""An ordinary PyTorch loop, whose optimizer is on the service. Start `gradwire serve` first."""

import torch
from torch import nn

from gradwire.torch import RemoteOptimizer

STEPS = 150

torch.manual_seed(0)
points = torch.randn(512, 2)
is_far = (points.norm(dim=1) > 1.2).long()
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

# In place of torch.optim.AdamW(model.parameters()).
optimizer = RemoteOptimizer(model.parameters(), "adamw")
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, total_steps=STEPS)

for _ in range(STEPS):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(points), is_far).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()

accuracy = (model(points).argmax(dim=1) == is_far).float().mean()
print(f"Session {optimizer.id}: accuracy {accuracy:.3f}")
