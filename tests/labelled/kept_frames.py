"""Large frames are kept for a replay that never comes. malloc maps each for itself.

Label: leak
Part: tuning
Trace: attach --heap=off
"""

from service import background, requests

REPLAY = []

for number in requests(13):
    background(number)
    if number % 25 == 0:
        REPLAY.append(bytes([number % 256]) * 2_000_000)  # LEAK
