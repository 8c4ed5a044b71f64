"""A model stays in memory, and a list gains one number for each request.

The list has no bound, but it is too small to matter.

Label: healthy
Part: held out
"""

from service import background, requests

MODEL = b"w" * 150_000_000
LATENCIES = []

for number in requests(10):
    LATENCIES.append(len(background(number)))
