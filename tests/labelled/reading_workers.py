"""Forked workers walk a shared list, and copy its pages as they count references.

Label: healthy
Part: tuning
"""

import os
import time

ROWS = [f"row-{number:040}" for number in range(400_000)]

for _ in range(2):
    if os.fork() == 0:
        for start in range(0, len(ROWS), 500):
            sum(len(row) for row in ROWS[start : start + 500])
            time.sleep(0.01)
        os._exit(0)
os.wait()
os.wait()
