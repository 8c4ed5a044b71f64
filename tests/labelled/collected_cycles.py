"""Requests form cycles, which pile up until the garbage collector runs.

Label: healthy
Part: tuning
"""

import gc

from service import background, requests

gc.disable()
for number in requests(11):
    background(number)
    request = {"body": bytes([number % 256]) * 50_000}
    request["self"] = request
    if number % 450 == 449:
        gc.collect()
