"""Splits 800 MiB of a GPU of 1 GiB with small blocks that stay, and then asks for 400 MiB."""

import os

import torch

MIB = 1 << 20


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def keep_result():
    return block(2 * MIB)


batches = [block(100 * MIB) for _ in range(8)]
del batches
results, scratch = [], []
for _ in range(8):
    scratch.append(block(98 * MIB))
    results.append(keep_result())
del scratch
try:
    block(400 * MIB)
except torch.cuda.OutOfMemoryError:
    print("failed", flush=True)
os._exit(0)
