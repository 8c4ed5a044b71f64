"""Two forked workers read their parent's data, and each prints the kernel's count of its copied bytes.

The argument is the data: a `list` of objects, one flat `array`, or a `file` that each maps and writes to.
"""

import mmap
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.synchronize import Barrier
from pathlib import Path

SIZE = 48 << 20


def own_bytes() -> int:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty:")) << 10


def read_all(data: Sequence[object], step: int) -> None:
    for index in range(0, len(data), step):
        data[index]


def write_to_a_file() -> mmap.mmap:
    with tempfile.TemporaryFile(dir=".") as file:
        file.truncate(SIZE)
        pages = mmap.mmap(file.fileno(), SIZE, access=mmap.ACCESS_COPY)
    for index in range(0, SIZE, 4096):
        pages[index] = 1
    return pages


def work(data: Sequence[object], barrier: Barrier) -> None:
    kept = write_to_a_file() if sys.argv[1] == "file" else None
    read_all(data, 1 if isinstance(data, list) else 4096)
    barrier.wait()
    os.write(1, b"%d\n" % own_bytes())
    barrier.wait()
    del kept


if __name__ == "__main__":
    data = [f"{number:0200}" for number in range(SIZE // 256)] if sys.argv[1] == "list" else b"x" * SIZE
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    workers = [context.Process(target=work, args=(data, barrier)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    os.system("true")
