"""Something to attach to. For each line of input it swaps a block, and prints PyTorch's totals."""

import sys

import torch

old = [torch.empty(10 << 20, dtype=torch.uint8, device="cuda") for _ in range(5)]
new = []
print("ready", flush=True)
for _ in sys.stdin:
    old.pop()
    new.append(torch.empty(4096, dtype=torch.uint8, device="cuda"))
    print([torch.cuda.memory_allocated(), torch.cuda.memory_reserved()], flush=True)
