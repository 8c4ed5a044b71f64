"""Holds known amounts in two processes. One function has the name in argv[1], and leaks argv[2] MiB."""

import os
import sys

MIB = 1 << 20
kept: list[bytearray] = []


def leak() -> None:
    kept.append(bytearray(int(sys.argv[2]) * MIB))


def fill_cache() -> None:
    kept.append(bytearray((30 - int(sys.argv[2]) // 2) * MIB))


def spike() -> None:
    bytearray(100 * MIB)


def serve() -> None:
    fill_cache()
    leak()


def child() -> None:
    kept.append(bytearray(7 * MIB))
    os.execv("/bin/true", ["true", sys.argv[1]])


name = sys.argv[1]
leak.__code__ = leak.__code__.replace(co_name=name, co_qualname=name, co_filename=f"/{name}/<b>.py")
if os.fork() == 0:
    child()
os.wait()
spike()
serve()
os._exit(3)
