"""Puts PyTorch's allocator through its paces, and saves what PyTorch itself says of it in theirs.pickle."""

import os
import pickle

import torch

MIB = 1 << 20


def block(size, device):
    return torch.empty(size, dtype=torch.uint8, device=device)


def weights():
    return [block(size, "cuda:0") for size in [100, 5000, 3 * MIB, 30 * MIB + 1]]  # line: weights


def too_much():
    try:
        block(2000 * MIB, "cuda:0")  # line: too_much
    except torch.cuda.OutOfMemoryError:
        return True


torch.cuda.memory._record_memory_history(context=None)
kept = weights()
other = [block(n * MIB, "cuda:1") for n in range(1, 12)]
del other[::2]
stream = torch.cuda.Stream()
with torch.cuda.stream(stream):
    kept.append(block(7 * MIB, "cuda:0"))
    block(100 * MIB, "cuda:0")
shared = block(2 * MIB, "cuda:0")
shared.record_stream(stream)
del shared
block(200 * MIB, "cuda:1")
torch.cuda.empty_cache()
assert too_much()
kept += [
    block(12345, "cpu"),
    torch.empty(4096, dtype=torch.uint8, pin_memory=True),
    block(50 * MIB, "cuda:1"),
]
for size in [1 << 60, 54321]:
    try:
        kept.append(block(size, "cpu"))
    except RuntimeError:
        assert size == 1 << 60
del kept[-2]
torch.cuda.empty_cache()

with open("theirs.pickle", "wb") as out:
    pickle.dump((torch.cuda.memory._snapshot(), [torch.cuda.memory_stats(n) for n in range(2)]), out)
os._exit(0)
