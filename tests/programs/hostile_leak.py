"""Leaks from a function and a file that have the name in the second argument. The first is the number of steps."""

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
