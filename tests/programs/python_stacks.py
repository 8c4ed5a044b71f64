"""Allocates blocks of unique sizes in many places, and prints each size with the interpreter's own stack.

The argument is marker.c as a library. It is called through ctypes, which releases the GIL.
"""

import asyncio
import ctypes
import itertools
import json
import marshal
import os
import pathlib
import runpy
import sys
import tempfile
import threading
import traceback

marker = ctypes.CDLL(sys.argv[1])
sizes = itertools.count(1_000_003, 2)
marks = {}


def here():
    frames = traceback.walk_stack(sys._getframe(1))
    return [(frame.f_code.co_name, frame.f_code.co_filename, line) for frame, line in frames]


def mark():
    size = next(sizes)
    marks[size] = marker.marked(size) and here()


def generator():
    mark()
    yield mark()
    try:
        yield from (mark() for _ in range(2))
    finally:
        mark()


async def coroutine():
    mark()
    await asyncio.sleep(0)
    await asyncio.gather(inner_coroutine(), inner_coroutine())


async def inner_coroutine():
    mark()


class Thing:
    def __init__(self):
        mark()

    @property
    def value(self):
        return mark()

    def __del__(self):
        mark()


def recurse(depth):
    return recurse(depth - 1) if depth else mark()


def café_語_𠀀():
    mark()


def hot(iteration):
    if iteration % 1000 == 999:
        Thing()


def catcher():
    try:
        yield
    except ValueError:
        yield mark()


def delegator():
    yield from catcher()


def called_back():
    mark()
    thrown_into = delegator()
    next(thrown_into)
    thrown_into.throw(ValueError())


def in_thread(barrier):
    barrier.wait()
    for _ in range(20):
        mark()
    barrier.wait()


def renamed_elsewhere(template):
    """Runs code objects that another thread frees and makes, so this one calls no malloc between them."""
    box = []
    made, used = threading.Lock(), threading.Lock()
    made.acquire()

    def make():
        for n in range(50):
            used.acquire()
            box.clear()
            box.append(template.replace(co_name=f"other_{n:02}"))
            made.release()

    threading.Thread(target=make).start()
    for _ in range(50):
        made.acquire()
        exec(box[0], {"mark": mark})
        used.release()


class Name(str):
    pass


def main(folder):
    mark()
    list(generator())
    asyncio.run(coroutine())
    assert Thing().value is None
    sorted([1, 2], key=lambda _: mark() or 0)
    [mark() for _ in range(2)]
    recurse(240)
    café_語_𠀀()
    for iteration in range(3000):
        hot(iteration)

    callback = ctypes.CFUNCTYPE(None)(called_back)
    marker.call_back(callback)
    for _ in range(3):
        marker.call_back_on_thread(callback)
    barrier = threading.Barrier(8)
    threads = [threading.Thread(target=in_thread, args=(barrier,)) for _ in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

    (folder / "módulo.py").write_text("import __main__\n\n__main__.mark()\n")
    (folder / "outer.py").write_text("x = 1\n" * 3000 + "import módulo\n")
    sys.path.insert(0, str(folder))
    __import__("outer")
    (folder / "script.py").write_text("mark()\n")
    runpy.run_path(str(folder / "script.py"), {"mark": mark})

    # These die at once, and the next one gets the same addresses.
    for n in range(100):
        exec(compile("mark()", f"<made {n:03}>", "exec"))
        exec(f"def made_{n:03}(): mark()\nmade_{n:03}()", {"mark": mark})
        exec("\n" * n + "mark()")
    for n in range(5):
        long = compile("a = 1\n" * 700 + "\n" * n + "mark()", "long.py", "exec")
        exec(marshal.loads(marshal.dumps(long)), {"mark": mark})
    # The same, with no other call of malloc between one's end and the next one's start.
    for dump in [
        marshal.dumps(compile("a = 1\n" * 700 + "\n" * n + "mark()", "long.py", "exec")) for n in range(5)
    ]:
        exec(marshal.loads(dump), {"mark": mark})
    # A small code object doesn't come from malloc, and a large one does.
    for template in [compile("a = 1\n" * lines + "mark()", "template.py", "exec") for lines in (0, 700)]:
        for n in range(50):
            exec(template.replace(co_name=f"own_{n:02}"), {"mark": mark})
        renamed_elsewhere(template)
    exec(compile("mark()", "", "exec").replace(co_filename=Name("subclass.py")))
    exec(compile("mark()", "long" * 400 + ".py", "exec"))


with tempfile.TemporaryDirectory() as scratch:
    main(pathlib.Path(scratch))
json.dump(marks, sys.stdout)
sys.stdout.flush()
os._exit(0)
