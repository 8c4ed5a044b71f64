"""One job and one daemon, in a folder of their own."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parent

# A container may lack the network that NCCL would choose, and nothing here is to listen on one.
ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}

# The first would make the daemon run the job as another user. The others would change what is tested.
UNSET = ["SUDO_UID", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"]


class Failure(Exception):
    """A check has failed, or could not be made."""


class Skip(Exception):
    """This machine lacks what a check is about."""


@dataclass
class Checkpoint:
    """What a job and memtrace say of the same moment."""

    theirs: dict[str, Any]
    # The job's process in our JSON.
    process: dict[str, Any]
    # Our export for PyTorch's visualizer, if the job has a pool.
    export: dict[str, Any] | None

    def domain(self, name: str, device: str | None = "cuda:0") -> dict[str, Any]:
        for domain in self.process["domains"]:
            if (domain["domain"], domain["device"]) == (name, device):
                return dict(domain)
        found = [f"{it['domain']} {it['device']}" for it in self.process["domains"]]
        raise Failure(f"no domain {name} on {device}; there are {found}, and the gaps {self.gaps()}")

    def gpu(self) -> dict[str, Any]:
        for gpu in self.process["gpus"]:
            if gpu["device"] == "cuda:0":
                return dict(gpu)
        raise Failure(f"cuda:0 is not among the GPUs: {self.process['gpus']}")

    def gaps(self) -> list[str]:
        return sorted({gap["kind"] for gap in self.process["gaps"]})


class Session:
    """Nothing in it waits beyond `deadline`, and all that it has started ends with `close`."""

    def __init__(self, folder: Path, deadline: float) -> None:
        self.folder = folder
        self.deadline = deadline
        # A socket's path has to be short, and the caches of compilers are not worth keeping.
        self.scratch = Path(tempfile.mkdtemp(prefix="gpu-kit-"))
        self.environment = {name: value for name, value in os.environ.items() if name not in UNSET}
        self.environment.update(
            ENVIRONMENT,
            MEMTRACE_SOCKET=str(self.scratch / "socket"),
            TORCHINDUCTOR_CACHE_DIR=str(self.scratch / "inductor"),
            TRITON_CACHE_DIR=str(self.scratch / "triton"),
        )
        self.children: list[subprocess.Popen[bytes]] = []
        self.checkpoints = 0

    def _spawn(self, command: list[str], log: str) -> None:
        with open(self.folder / log, "wb") as out:
            self.children.append(
                subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=self.environment,
                    stdin=subprocess.PIPE,
                    stdout=out,
                    stderr=out,
                    bufsize=0,
                    start_new_session=True,
                )
            )

    def _wait_until(self, what: str, holds: Callable[[], bool]) -> None:
        while not holds():
            for child in self.children:
                if child.poll() is not None:
                    raise Failure(f"exit status {child.returncode} before {what}: {self._last_error()}")
            if time.monotonic() > self.deadline:
                raise Failure(f"time ran out before {what}")
            time.sleep(0.02)

    def _last_error(self) -> str:
        logs = sorted(self.folder.glob("*.log"))
        lines = [line for log in logs for line in log.read_text(errors="replace").splitlines() if line]
        errors = [line for line in lines if "error" in line.lower() or "memtraced:" in line]
        return (errors or lines or ["no output"])[-1].strip()

    def start(self, job: str, *, traced: bool = True, **variables: str) -> None:
        self.environment.update(variables)
        daemon = [str(KIT / "memtraced"), "--heap=off", "--"] if traced else []
        self._spawn([*daemon, sys.executable, str(KIT / "jobs.py"), job], "job.log")

    def attach(self, pid: int) -> None:
        self._spawn([str(KIT / "memtraced"), "--heap=off", f"--follow-pid={pid}"], "memtraced.log")
        log = self.folder / "memtraced.log"
        self._wait_until("the daemon had attached", lambda: b"listening on" in log.read_bytes())

    def ctl(self, *arguments: str) -> str:
        command = [str(KIT / "memtracectl"), *arguments]
        timeout = max(1.0, self.deadline - time.monotonic())
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, timeout=timeout
        )
        with open(self.folder / "memtracectl.txt", "ab") as log:
            log.write(f"$ {' '.join(arguments)}\n".encode() + done.stderr + done.stdout[:100_000])
        output = done.stdout.decode(errors="replace")
        if done.returncode != 0:
            raise Failure(f"memtracectl {arguments[0]}: {done.stderr.decode(errors='replace') or output}")
        return output

    def advance(self) -> dict[str, Any]:
        """Lets the job run to its next checkpoint, and returns what it says there."""
        stdin = self.children[0].stdin
        if self.checkpoints and stdin:
            stdin.write(b"\n")
        saved = self.folder / f"{self.checkpoints}.theirs"
        self._wait_until(f"the job's checkpoint {self.checkpoints}", saved.exists)
        self.checkpoints += 1
        theirs: dict[str, Any] = pickle.loads(saved.read_bytes())
        if "skip" in theirs:
            raise Skip(theirs["skip"])
        return theirs

    def measure(self, theirs: dict[str, Any]) -> Checkpoint:
        """Takes a snapshot of the job as it waits."""
        name = str(self.checkpoints - 1)
        self.ctl("snapshot", "-o", f"{name}.memtrace")
        report = ["report", f"{name}.memtrace", f"--pid={theirs['pid']}"]
        # Only for the log.
        self.ctl(*report, "--top=3")
        # A process has an entry for each program that it has run.
        process = json.loads(self.ctl(*report, "--format=json"))["processes"][-1]
        export = None
        if any("reported_bytes" in domain for domain in process["domains"]):
            self.ctl(*report, "-o", str(self.scratch / f"{name}.pickle"))
            export = pickle.loads((self.scratch / f"{name}.pickle").read_bytes())
        return Checkpoint(theirs, process, export)

    def next(self) -> Checkpoint:
        return self.measure(self.advance())

    def close(self) -> None:
        """The job ends when its input does, and a daemon that has launched it ends with it."""
        for child in self.children:
            if child.stdin:
                child.stdin.close()
        for child in self.children[1:]:
            child.terminate()
        end = time.monotonic() + 5
        for child in self.children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(0.1, end - time.monotonic()))
            # The group is the child's own, and has its workers too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        shutil.rmtree(self.scratch, ignore_errors=True)
