"""A PyTorch script that marks its phases for `gpuenergy run`. It trains for two seconds."""

import time

import torch

import gpuenergy_magic as ge

ge.label("set-up")
layers = [part for _ in range(4) for part in (torch.nn.Linear(4096, 4096), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).cuda()
optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
batch = torch.randn(4096, 4096, device="cuda")

ge.label("train")
end_s = time.monotonic() + 2
while time.monotonic() < end_s:
    optimiser.zero_grad()
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    optimiser.step()
    last_loss = loss.item()

ge.label("exit")
print(f"loss {last_loss:.4f}")
