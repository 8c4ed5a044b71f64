"""Takes one step of training for each line of input, and prints the bytes then allocated on the GPU."""

import sys

import torch

model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in sys.stdin:
    optimizer.zero_grad()
    model(torch.zeros(64, 256).cuda()).sum().backward()
    optimizer.step()
    print(torch.cuda.memory_allocated(), flush=True)
