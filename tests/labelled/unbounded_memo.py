"""A memo with no bound, whose keys never repeat, beside a larger one that fills.

Label: leak
Part: held out
Trace: --fast
"""

import functools

from service import background, requests


@functools.lru_cache(maxsize=400)
def thumbnail(number):
    return bytes([number % 256]) * 100_000


@functools.cache
def render(number):
    return f"<p>{number}</p>" * 600  # LEAK


for number in requests(11):
    background(number)
    thumbnail(number)
    render(number)
