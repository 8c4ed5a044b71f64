"""Prints the nanoseconds that allocating and freeing one CUDA tensor takes.

With the argument `history`, PyTorch records it with Python and C++ stacks.
"""

import sys
import time

import torch


def measure(count: int) -> float:
    start = time.perf_counter_ns()
    for _ in range(count):
        torch.empty(1000, device="cuda")
    return (time.perf_counter_ns() - start) / count


if __name__ == "__main__":
    if "history" in sys.argv[1:]:
        torch.cuda.memory._record_memory_history(stacks="all", max_entries=100_000)
    measure(2000)
    print(measure(30_000))
