"""Allocates with each word of the interpreter's structures wrong in turn, and prints how often."""

import ctypes
import sys

WORD = 8

# PyDLL keeps the GIL, so the interpreter never sees what is wrong.
allocate_with = ctypes.PyDLL(sys.argv[1]).allocate_with
allocate_with.argtypes = [ctypes.c_void_p, ctypes.c_uint64]


def address_from(function: str) -> int:
    getter = getattr(ctypes.pythonapi, function)
    getter.restype = ctypes.c_void_p
    return int(getter())


def corrupt() -> int:
    frame = sys._getframe()
    code = frame.f_code
    lines = getattr(code, "co_linetable", None) or code.co_lnotab
    frame_data = id(frame)
    if sys.version_info >= (3, 11):
        frame_data = ctypes.c_uint64.from_address(id(frame) + object.__basicsize__ + WORD).value
    structures = [
        (frame_data, 14),
        (id(code), 26),
        (id(code.co_name), 7),
        (id(code.co_filename), 9),
        (id(lines), 9),
        (address_from("PyThreadState_Get"), 24),
        (address_from("PyInterpreterState_Get"), 12),
    ]
    calls = 0
    for start, words in structures:
        for word in range(words):
            # Its own address makes a list go round for ever.
            for value in (0, 1, (1 << 28) - 1, 1 << 62, (1 << 64) - 1, start, id(code)):
                allocate_with(start + WORD * word, value)
                calls += 1
    return calls


def recovered() -> None:
    allocate_with(ctypes.byref(ctypes.c_uint64()), 0)


print(corrupt())
recovered()
