"""Entries expire after four seconds, so the cache grows for that long.

Label: healthy
Part: tuning
Trace: --heap=off
"""

import collections
import time

from service import background, requests

ENTRIES = collections.deque()

for number in requests(12):
    background(number)
    ENTRIES.append((time.monotonic(), b"e" * (30_000 + number % 9), [{"row": row} for row in range(100)]))
    while ENTRIES[0][0] < time.monotonic() - 4:
        ENTRIES.popleft()
