"""What the Python programs share: a clock, and the healthy allocations of a small server."""

import json
import time

TEMPLATES = {}
LOG = []


def requests(seconds, pause=0.005):
    end = time.monotonic() + seconds
    number = 0
    while time.monotonic() < end:
        yield number
        number += 1
        time.sleep(pause)


def background(number):
    """A cache that fills in the first second, a log that is flushed in batches, and a reply."""
    if number % 100 not in TEMPLATES:
        TEMPLATES[number % 100] = b"t" * 60_000
    if len(LOG) == 150:
        LOG.clear()
    LOG.append(b"l" * (8000 + number % 7))
    return json.dumps([{"id": row, "name": f"row-{row}"} for row in range(20)])
