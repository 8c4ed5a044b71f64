"""Small objects are kept in a dict, while busier code makes many more and keeps none.

Label: leak
Part: tuning
Trace: attach --heap=off
"""

from service import background, requests

SEEN = {}

for number in requests(14):
    background(number)
    for item in range(100):
        SEEN[f"{number}-{item}"] = {"user": f"user-{number}", "tags": [number, item]}  # LEAK
