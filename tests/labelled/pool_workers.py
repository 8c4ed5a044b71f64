"""The workers of a pool remember every result.

Label: leak
Part: held out
"""

import multiprocessing
import time

from service import background

RESULTS = {}


def work(number):
    background(number)
    RESULTS[number] = bytes([number % 256]) * 20_000  # LEAK
    time.sleep(0.01)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(work, range(2700), chunksize=10)
