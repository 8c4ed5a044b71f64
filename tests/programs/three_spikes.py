"""Holds 300, 120 and 200 MB for a moment each, and then keeps 60 MB."""

import time


def hold(size):
    block = b"x" * size
    time.sleep(0.3)
    return block


def enrich():
    hold(300_000_000)


def export():
    hold(120_000_000)


def summarize():
    hold(200_000_000)


def reload_model():
    return hold(60_000_000)


for step in enrich, export, summarize, reload_model:
    time.sleep(0.5)
    kept = step()
time.sleep(0.5)
