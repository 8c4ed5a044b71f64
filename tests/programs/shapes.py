"""Memory of several shapes. The first argument names one, and the second is how many seconds it takes."""

import functools
import json
import sys
import time

SEEN = {}


def search():
    return len(json.dumps([{"id": i, "name": f"row-{i}"} for i in range(20)]))


def remember(n):
    SEEN[f"request-{n}"] = {"user": f"user-{n}", "tags": [n, n + 1]}


@functools.lru_cache(maxsize=8000)
def recall(n):
    return {"user": f"user-{n}", "tags": [n, n + 1]}


def serve(keep, seconds):
    """Keeps 8,000 entries a second, however slow the machine is."""
    print("ready", flush=True)
    start, kept = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        while kept < elapsed * 8000:
            kept += 1
            keep(kept)
            if kept % 20 == 0:
                search()
        time.sleep(0.01)


def hold(size):
    block = b"x" * size
    time.sleep(0.1)
    return len(block)


def enrich():
    hold(80_000_000)


def spike(seconds):
    time.sleep(seconds / 2)
    enrich()
    hold(20_000_000)
    time.sleep(seconds / 2)


def steps(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        hold(80_000_000)
        time.sleep(0.05)


SHAPES = {
    "leak": functools.partial(serve, remember),
    "cache": functools.partial(serve, recall),
    "spike": spike,
    "steps": steps,
    "refused": lambda _: hold(1 << 46),
}
SHAPES[sys.argv[1]](float(sys.argv[2]))
