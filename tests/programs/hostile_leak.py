"""Usage: hostile_leak.py STEPS NAME. Leaks from a function and a file that are called NAME."""

import sys
import time

kept: list[bytearray] = []


def leak() -> None:
    kept.append(bytearray(100_000))


name = sys.argv[2]
leak.__code__ = leak.__code__.replace(co_name=name, co_filename=name)
if sys.version_info >= (3, 11):
    leak.__code__ = leak.__code__.replace(co_qualname=name)
for _ in range(int(sys.argv[1])):
    leak()
    time.sleep(0.05)
