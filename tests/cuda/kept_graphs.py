"""Usage: kept_graphs.py SECONDS. Trains on the CPU, and keeps each evaluation's loss with its graph."""

import sys
import time

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(64, 256)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(3)))
        self.head = nn.Linear(256, 100)

    def forward(self, batch):
        hidden = torch.relu(self.embed(batch))
        hidden = self.blocks(hidden)
        return self.head(hidden)


def train(model, optimizer):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.randn(64, 64)), torch.zeros(64, dtype=torch.long)).backward()
    optimizer.step()


def evaluate(model):
    batch = torch.randn(64, 64)
    scores = model(batch)  # line: evaluate
    return nn.functional.cross_entropy(scores, torch.zeros(64, dtype=torch.long))


torch.set_num_threads(1)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
train(model, optimizer)
print("ready", flush=True)
losses = []
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    train(model, optimizer)
    losses.append(evaluate(model))
    time.sleep(0.05)
