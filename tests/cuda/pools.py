"""Usage: pools.py ALLOCATOR. For each line of input, takes a step with private pools and prints its time."""

import ctypes
import os
import pickle
import sys
import time

import torch

MIB = 1 << 20


def block(size):
    return torch.empty(size * MIB, dtype=torch.uint8, device="cuda")


def steps():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(200)
    kept = [block(100)]
    block(30)
    yield

    plugged = torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "allocate", "release")
    own_pool = torch.cuda.MemPool(plugged.allocator())
    with torch.cuda.use_mem_pool(own_pool):
        kept.append(block(64))
    library = ctypes.CDLL(sys.argv[1])
    assert library.scratch()
    yield

    assert library.fall_asleep() == 0
    yield

    assert library.wake() == 0
    with torch.cuda.use_mem_pool(pool):
        kept.append(block(20))
    kept.append(block(600))
    try:
        block(150)
    except torch.cuda.OutOfMemoryError:
        with open("theirs.pickle", "wb") as out:
            pickle.dump(torch.cuda.memory._snapshot(), out)
        yield


print("ready", flush=True)
taken = steps()
for _ in sys.stdin:
    next(taken)
    print(time.time_ns(), flush=True)
os._exit(0)
