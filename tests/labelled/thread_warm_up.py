"""A pool starts its threads as the load rises, and each keeps a buffer.

Label: healthy
Part: tuning
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from service import requests

LOCAL = threading.local()


def work(seconds):
    if not hasattr(LOCAL, "buffer"):
        LOCAL.buffer = b"b" * 3_000_000
    time.sleep(seconds)


with ThreadPoolExecutor(16) as pool:
    for number in requests(11, pause=0.02):
        pool.submit(work, min(number, 250) / 1000)
