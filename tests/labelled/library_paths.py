"""One line keeps objects that the standard library allocates by several paths.

Label: leak
Part: tuning
"""

import copy
import json
import pickle

from service import background, requests

DOCUMENT = json.dumps({"text": "x" * 3000, "rows": list(range(100))})
KEPT = []

for number in requests(10):
    background(number)
    KEPT.append((json.loads(DOCUMENT), copy.deepcopy(bytearray(2500)), pickle.dumps(DOCUMENT)))  # LEAK
