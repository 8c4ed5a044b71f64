"""Ends objects in the ways that could go wrong off Python's free lists, and prints what it sees."""

import collections
import ctypes
import gc
import importlib
import os
import sys
import threading
import tracemalloc

CHURN = "for n in range(3000): row = {'n': [n * 0.5, (n, n)]}"


def optional(*names):
    for name in names:
        try:
            return importlib.import_module(name)
        except ImportError:
            pass


class Row(dict):
    pass


class Noisy:
    def __del__(self):
        print("finalized", gc.collect() >= 0)


def nest_deeply():
    wrappers = [lambda it: [it], lambda it: (it,), lambda it: {"in": it}, lambda it: Row(a=it)]
    wrappers.append(lambda it: collections.OrderedDict(a=it))
    # Its types inherit their destructors from list and dict.
    if subtypes := optional("xxsubtype"):
        wrappers += [lambda it: subtypes.spamlist([it]), lambda it: subtypes.spamdict(a=it)]
    for wrap in wrappers:
        nest = Noisy()
        for _ in range(200_000):
            nest = wrap(nest)
        del nest


def watch_a_dict():
    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    def watcher(event, address, key, value):
        revived.append(ctypes.cast(address, ctypes.py_object).value)
        return 0

    revived = []
    watched = {"n": 1}
    number = ctypes.pythonapi.PyDict_AddWatcher(watcher)
    ctypes.pythonapi.PyDict_Watch(number, ctypes.c_void_p(id(watched)))
    del watched
    ctypes.pythonapi.PyDict_ClearWatcher(number)
    print(revived, type(revived[0]) is dict)


def in_subinterpreter():
    if interpreters := optional("_interpreters", "_xxsubinterpreters"):
        interpreter = interpreters.create()
        print(interpreters.run_string(interpreter, CHURN))
        interpreters.destroy(interpreter)


nest_deeply()
if sys.version_info >= (3, 12):
    watch_a_dict()
in_subinterpreter()

threads = [threading.Thread(target=exec, args=(CHURN, {})) for _ in range(8)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()

tracemalloc.start()
exec(CHURN)
tracemalloc.stop()

sys.stdout.flush()
if os.fork() == 0:
    exec(CHURN)
    sys.exit(7)
print(os.wait()[1])
at_exit = {"last": [(Noisy(),)]}
