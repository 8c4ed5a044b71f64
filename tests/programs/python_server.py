"""Something to attach to. For each line of input, a thread that has been running all along allocates."""

import queue
import sys
import threading

orders = queue.Queue()
kept = []


def serve():
    while orders.get():
        kept.append(bytearray(555_555))  # line: serve
        print("ok", flush=True)


threading.Thread(target=serve, daemon=True).start()
print("ready", flush=True)
for line in sys.stdin:
    orders.put(line)
