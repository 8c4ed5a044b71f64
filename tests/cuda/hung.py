"""Uses two GPUs, forks a worker, and waits. Each line of input names some work, and gets the totals."""

import os
import sys

import torch

MIB = 1 << 20


def block(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=device)


old = [block(size) for size in [1000, 2000, 3 * MIB, 5 * MIB, 30 * MIB, 50 * MIB]]
other = block(12 * MIB, 1)
ended, ending = os.pipe()
if os.fork() == 0:
    os.close(ending)
    os.read(ended, 1)
    os._exit(0)

print("ready", flush=True)
for order in sys.stdin:
    if order == "work\n":
        # Blocks come and go in old segments and in new ones, and an old segment goes back.
        del old[::2]
        new = [block(size) for size in [500, 2 * MIB, 60 * MIB]]
        block(4 * MIB)
        del new[0], old[-1]
        torch.cuda.empty_cache()
    totals = [[torch.cuda.memory_allocated(it), torch.cuda.memory_reserved(it)] for it in range(2)]
    print(totals, flush=True)
os._exit(0)
