"""Every request's body goes into a list that nothing reads.

Label: leak
Part: held out
"""

from service import background, requests

AUDIT = []

for number in requests(10):
    background(number)
    AUDIT.append(bytes([number % 256]) * 12_000)  # LEAK
