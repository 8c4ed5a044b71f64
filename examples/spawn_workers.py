"""Four workers, started with `spawn`, that each build a list of numbers and map it into a second one.

Trace it with `cargo xtask run python3 examples/spawn_workers.py`.
"""

import multiprocessing


def work(rank: int) -> None:
    numbers = list(range(10_000))
    scaled = list(map(lambda number: number * rank, numbers))
    print(f"worker {rank}: {sum(scaled)}")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=work, args=(rank,)) for rank in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
