"""A small suite for `memtracectl check`. With ORDERS=160000, `test_export` takes four times the memory."""

import json
import os
import sqlite3

ORDERS = int(os.environ.get("ORDERS", "40000"))


def render(count: int) -> list[bytes]:
    return [bytes(1000) for _ in range(count)]


def test_import() -> None:
    archive = bytearray(400_000_000)
    assert archive.count(1) == 0


def test_export() -> None:
    assert len(render(ORDERS)) == ORDERS


def test_totals() -> None:
    database = sqlite3.connect(":memory:")
    database.execute("create table orders(id, note)")
    database.executemany("insert into orders values(?, ?)", ((n, "x" * 200) for n in range(50_000)))
    assert database.execute("select count(*) from orders").fetchone() == (50_000,)
    database.close()


def test_round_trip() -> None:
    orders = [{"id": n, "note": "x" * 600} for n in range(10_000)]
    assert json.loads(json.dumps(orders)) == orders
