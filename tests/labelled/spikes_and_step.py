"""Arrays are held for a moment, and a model that is loaded late stays.

Label: healthy
Part: tuning
"""

import time


def hold(size):
    block = b"x" * size
    time.sleep(0.3)
    return block


for size in 100, 250, 120, 180:
    time.sleep(1)
    hold(size * 1_000_000)
model = hold(60_000_000)
time.sleep(3)
hold(300_000_000)
