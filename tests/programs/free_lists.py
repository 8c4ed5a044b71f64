"""For each kind of object with a free list, `drop_KIND` releases one just before `keep_KIND` keeps one.

The argument says where: in the `main` thread, in another `thread`, or with `tracemalloc` on.
Prints the bytes of each kind.
"""

import gc
import os
import sys
import threading
import tracemalloc

ROUNDS = 5000
WIDE = dict.fromkeys("abcdefgh")


def drop_dict(n):
    return {"n": n}


def keep_dict(n):
    return {"n": None}


def drop_filled(n):
    return len({"n": n})


def keep_filled(n):
    entry = {}
    entry["n"] = drop_filled(n)
    return entry


def drop_grown(n, last=[None]):  # noqa: B006
    last[0] = grown = {}
    for name in WIDE:
        grown[name] = n


def keep_grown(n):
    return {"n": None}


def drop_list(n):
    return [n]


def keep_list(n):
    return []


def drop_tuple(n):
    return n, n


def keep_tuple(n):
    return n, None


def drop_float(n, x=0.5):
    return x * x + x * x


def keep_float(n, x=0.5):
    return x + x


def drop_int(n, x=1000):
    return x * x + x * x


def keep_int(n, x=1000):
    return x + x


def run():
    for kind in "dict", "filled", "grown", "list", "tuple", "float", "int":
        drop = globals()[f"drop_{kind}"]
        keep = globals()[f"keep_{kind}"]
        kept = KEPT[kind] = [None] * ROUNDS
        # A full collection resets the lists.
        gc.collect()
        for n in range(ROUNDS):
            drop(n)
            kept[n] = keep(n)
        print(kind, ROUNDS * sys.getsizeof(kept[0]), flush=True)


KEPT = {}
if sys.argv[1] == "tracemalloc":
    tracemalloc.start()
if sys.argv[1] == "thread":
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
else:
    run()
# An orderly end would free them.
os._exit(0)
