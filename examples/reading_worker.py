"""A forked worker that only reads a large list, and grows all the same.

Reading an object changes its reference count, so the kernel copies the page that holds it. No malloc is
involved.
"""

import multiprocessing
from pathlib import Path


def own_mebibytes() -> int:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty:")) // 1024


def total_length(names: list[str]) -> int:
    return sum(len(name) for name in names)


def work(names: list[str]) -> None:
    before = own_mebibytes()
    total_length(names)
    print(f"by the kernel's count, the worker has copied {own_mebibytes() - before} MiB")


if __name__ == "__main__":
    names = [f"images/{number:09}.jpg" for number in range(2_000_000)]
    worker = multiprocessing.get_context("fork").Process(target=work, args=(names,))
    worker.start()
    worker.join()
