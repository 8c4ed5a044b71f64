"""The kit's cases. Each runs one job, and gives the table its rows: a name and a check."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import checks
from session import Session, Skip

Rows = Iterator[tuple[str, Callable[[], str]]]

# How much longer a step may take under the probes.
MAX_SLOWDOWN = 1.10


def doctor(session: Session) -> Rows:
    def check() -> str:
        session.ctl("doctor")
        found = json.loads(session.ctl("doctor", "--format=json"))["checks"]
        limited = [it["name"] for it in found if it["result"] == "limited"]
        return f"Linux {os.uname().release}" + (f"; limited: {', '.join(limited)}" if limited else "")

    yield "doctor", check


def plain(session: Session) -> Rows:
    session.start("training")
    first = session.next()
    yield "training", lambda: f"PyTorch {first.theirs['version']}: {checks.to_the_byte(first)}"
    yield "training: stacks and gaps", lambda: checks.whole(first)
    yield "training: CUDA's calls", lambda: checks.counted_once(first)
    yield "physical GPU", lambda: checks.physical(first)
    second = session.next()
    yield "total against NVML", lambda: checks.against_nvml(first, second)


def expandable(session: Session) -> Rows:
    session.start("training", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    point = session.next()
    yield "expandable segments", lambda: checks.expandable(point)
    yield "expandable segments: handles", lambda: checks.counted_once(point)


def graphs(session: Session) -> Rows:
    session.start("graphs")
    point = session.next()
    yield "CUDA graphs", lambda: checks.private_pools(point)


def compiled(session: Session) -> Rows:
    session.start("compiled")
    point = session.next()
    # The compiler may reset PyTorch's peak as it measures kernels.
    yield "torch.compile", lambda: f"{point.theirs['how']}: {checks.to_the_byte(point, with_peak=False)}"


def asynchronous(session: Session) -> Rows:
    session.start("asynchronous", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    point = session.next()
    yield "async backend", lambda: checks.asynchronous(point)


def pinned(session: Session) -> Rows:
    session.start("loader")
    point = session.next()
    yield "pinned batches", lambda: checks.pinned(point)


def nccl(session: Session) -> Rows:
    session.start("collective")
    during = session.next()
    yield "NCCL", lambda: checks.collective(during)
    after = session.next()
    yield "NCCL: after its group", lambda: checks.collective_ended(during, after)


def out_of_memory(session: Session) -> Rows:
    session.start("out_of_memory")
    point = session.next()
    yield "out of memory", lambda: checks.out_of_memory(point)


def attach(session: Session) -> Rows:
    session.start("attached", traced=False)
    theirs = session.advance()
    session.attach(theirs["pid"])
    hung = session.measure(theirs)
    yield "hung job", lambda: checks.totals(hung)
    yield "hung job: NVML", lambda: f"{checks.physical(hung)}, context {checks.mib(checks.context(hung))}"
    later = session.next()
    yield "late attach", lambda: checks.late(later)


def jax(session: Session) -> Rows:
    if not find_spec("jax"):
        raise Skip("it is not installed")
    session.start("with_jax")
    point = session.next()
    yield "JAX", lambda: checks.jax(point)


def cupy(session: Session) -> Rows:
    if not find_spec("cupy"):
        raise Skip("it is not installed")
    session.start("with_cupy")
    point = session.next()
    yield "CuPy", lambda: checks.cupy(point)


def timing(session: Session) -> Rows:
    session.start("timed", traced=False)
    untraced = session.advance()
    session.attach(untraced["pid"])
    traced = session.next()

    def check() -> str:
        before, after = untraced["step"], traced.theirs["step"]
        summary = f"{1000 * after:.2f} ms against {1000 * before:.2f} untraced ({after / before - 1:+.1%})"
        checks.require(traced.domain("torch")["allocated_count"], "its steps were not traced")
        # The stand-ins run no kernels, so all of a step is the host's work.
        checks.require(after <= before * MAX_SLOWDOWN or "STANDIN_NVML" in os.environ, summary)
        return summary

    yield "time of a step", check


CASES: dict[str, Callable[[Session], Rows]] = {
    case.__name__: case
    for case in [doctor, plain, expandable, graphs, compiled, asynchronous, pinned, nccl, out_of_memory]
    + [attach, jax, cupy, timing]
}
