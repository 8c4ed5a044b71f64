#!/usr/bin/env python3
"""Checks memtrace against a real GPU, and prints a table. Run it as root, with a Python that has PyTorch.

It exits with 0 if no check has failed. The snapshots and logs of those that have are in failed.tar.gz.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cases import CASES
from session import Failure, Session, Skip

# Of the time for all cases, this much is kept for the one that has to run alone.
TIMING_SHARE = 0.15
# A case that hangs leaves the others this much of it.
CASE_SHARE = 0.6


@dataclass
class Row:
    result: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.result:<4}  {self.name:<28}  {' '.join(self.detail.split())[:300]}"


def row_for(name: str, error: Exception, folder: Path) -> Row:
    if isinstance(error, Skip):
        return Row("skip", name, str(error))
    with open(folder / "failures.txt", "a") as log:
        log.write(f"{name}\n{traceback.format_exc()}\n")
    return Row("FAIL", name, str(error) if isinstance(error, Failure) else f"the kit itself: {error!r}")


def run_case(name: str, folder: Path, deadline: float) -> list[Row]:
    """Its folder is kept only if a check fails."""
    folder.mkdir()
    session = Session(folder, deadline)
    rows = []
    start = time.monotonic()
    try:
        if start > deadline:
            raise Failure("time ran out before it began")
        for row, check in CASES[name](session):
            try:
                rows.append(Row("pass", row, check()))
            except Exception as error:
                rows.append(row_for(row, error, folder))
    except Exception as error:
        rows.append(row_for(name, error, folder))
    finally:
        session.close()
    if all(row.result != "FAIL" for row in rows):
        shutil.rmtree(folder)
    results = " ".join(row.result for row in rows)
    print(f"{name}, {time.monotonic() - start:.0f} s: {results}", file=sys.stderr, flush=True)
    return rows


def run_all(names: list[str], work: Path, seconds: float, at_once: int) -> list[Row]:
    end = time.monotonic() + seconds
    shared_end = end - TIMING_SHARE * seconds

    def run_shared(name: str) -> list[Row]:
        return run_case(name, work / name, min(shared_end, time.monotonic() + CASE_SHARE * seconds))

    rows = {}
    if "doctor" in names:
        rows["doctor"] = run_shared("doctor")
        if any(row.result == "FAIL" for row in rows["doctor"]):
            return rows["doctor"]
    # The compiler takes the longest, so it starts first.
    shared = sorted((it for it in names if it not in ("doctor", "timing")), key=lambda it: it != "compiled")
    with ThreadPoolExecutor(at_once) as pool:
        rows.update(zip(shared, pool.map(run_shared, shared)))
    if "timing" in names:
        rows["timing"] = run_case("timing", work / "timing", end)
    return [row for name in names for row in rows[name]]


def describe_machine() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return "no nvidia-smi"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"only these of: {', '.join(CASES)}")
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-kit-results"), help="the folder for the results"
    )
    parser.add_argument("--seconds", type=float, default=270, help="when to give up; 270 by default")
    parser.add_argument("--at-once", type=int, help="how many cases run side by side; by default up to 4")
    options = parser.parse_args()
    unknown = [name for name in options.cases if name not in CASES]
    if unknown:
        parser.error(f"there is no case {unknown[0]}. There are: {', '.join(CASES)}")
    if os.geteuid() != 0:
        parser.error("tracing needs root")
    if not find_spec("torch"):
        parser.error(f"{sys.executable} has no PyTorch. Run this with a Python that has")
    names = [name for name in CASES if name in options.cases or not options.cases]
    at_once = max(1, options.at_once or min(4, len(os.sched_getaffinity(0)) // 2))
    options.out.mkdir(parents=True, exist_ok=True)
    archive = options.out / "failed.tar.gz"
    archive.unlink(missing_ok=True)

    machine = describe_machine()
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as work:
        rows = run_all(names, Path(work), options.seconds, at_once)
        failed = sum(row.result == "FAIL" for row in rows)
        ending = f"{failed} failed: see {archive}" if failed else "None failed."
        table = "\n".join([machine, *map(str, rows), ending])
        print(table, flush=True)
        (options.out / "table.txt").write_text(table + "\n")
        if failed:
            with tarfile.open(archive, "w:gz", compresslevel=6) as out:
                out.add(work, arcname="failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
