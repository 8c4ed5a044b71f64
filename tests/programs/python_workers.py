"""Starts workers in every way. Each allocates once in `task` and exits; a `manager` starts its own."""

import concurrent.futures
import multiprocessing
import subprocess
import sys


def task():
    return len(bytearray(777_777))  # line: task


def manager(method):
    run(method, task)
    bytearray(5_000_000)


def run(method, target, *args):
    context = multiprocessing.get_context(method)
    workers = [context.Process(target=target, args=args) for _ in range(2)]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]


if __name__ == "__main__" and len(sys.argv) > 1:
    task()
elif __name__ == "__main__":
    for method in ["spawn", "fork", "forkserver"]:
        run(method, task)
        run(method, manager, method)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(task).result()
    subprocess.run([sys.executable, __file__, "task"], check=True)
