"""Allocates by libc's own malloc and frees by the process's free, and the other way round."""

import ctypes

LIBC = ctypes.CDLL("libc.so.6")
PROCESS = ctypes.CDLL(None)


def cross(source, sink, size):
    source.malloc.restype = ctypes.c_void_p
    blocks = [source.malloc(size) for _ in range(100)]
    for block in blocks[:40]:
        sink.free(ctypes.c_void_p(block))


def from_libc():
    cross(LIBC, PROCESS, 123_001)


def from_process():
    cross(PROCESS, LIBC, 123_002)


from_libc()
from_process()
