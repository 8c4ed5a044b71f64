"""Usage: jobs.py NAME. The programs that the kit traces.

At each checkpoint a job saves what its own library says that it holds, in N.theirs, and waits for a line
of input. Nothing may allocate on the GPU meanwhile.
"""

from __future__ import annotations

import gc
import os
import pickle
import shutil
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

MIB = 1 << 20
WIDTH = 1024
BATCH = 64

Account = dict[str, Any]
Job = Iterator[Account]


def start_torch(*, history: bool = True) -> Any:
    import torch

    torch.set_num_threads(1)
    torch.cuda.init()
    if history:
        torch.cuda.memory._record_memory_history(context=None, max_entries=1_000_000)
    return torch


def account(torch: Any, **more: Any) -> Account:
    """What PyTorch says, once it has nothing more to free."""
    gc.collect()
    torch.cuda.synchronize()
    is_native = torch.cuda.get_allocator_backend() == "native"
    return {
        "version": str(torch.__version__),
        "uuid": str(getattr(torch.cuda.get_device_properties(0), "uuid", "")),
        "stats": dict(torch.cuda.memory_stats(0)),
        "snapshot": torch.cuda.memory._snapshot() if is_native else None,
        **more,
    }


class Trainer:
    """A small network, its optimizer, and one batch whose address stays the same."""

    def __init__(self, torch: Any, width: int = WIDTH, layers: int = 3, batch: int = BATCH) -> None:
        nn = torch.nn
        parts = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())]
        self.model = nn.Sequential(*parts).cuda()
        self.forward = self.model
        # It reads nothing back from the GPU, so it can be captured.
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001, momentum=0.9)
        self.batch = torch.ones(batch, width, device="cuda")

    def step(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)
        self.forward(self.batch).sum().backward()
        self.optimizer.step()

    def train(self, steps: int = 5) -> None:
        for _ in range(steps):
            self.step()


def block(torch: Any, size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def training() -> Job:
    torch = start_torch()
    trainer = Trainer(torch)
    trainer.train()
    block(torch, 100 * MIB)
    torch.cuda.empty_cache()
    trainer.train()
    yield account(torch)
    # It starts no kernel, so the driver has no cause to load more code.
    kept = block(torch, 256 * MIB)
    yield account(torch, kept=kept.numel())


def graphs() -> Job:
    torch = start_torch()
    trainer = Trainer(torch)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        trainer.train(3)
    torch.cuda.current_stream().wait_stream(side)
    trainer.optimizer.zero_grad(set_to_none=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        trainer.step()
        block(torch, 50 * MIB)
    for _ in range(3):
        graph.replay()
    yield account(torch)


def compiled() -> Job:
    torch = start_torch()
    trainer = Trainer(torch, layers=2)
    # Triton builds its launchers with a C compiler.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_header = os.path.exists(os.path.join(sysconfig.get_paths()["include"], "Python.h"))
    has_triton = find_spec("triton") and compiler and has_header
    options = {"mode": "reduce-overhead"} if has_triton else {"backend": "aot_eager"}
    trainer.forward = torch.compile(trainer.model, **options)
    for _ in range(5):
        if has_triton:
            torch.compiler.cudagraph_mark_step_begin()
        trainer.step()
    yield account(torch, how=", ".join(options.values()))


def asynchronous() -> Job:
    torch = start_torch(history=False)
    trainer = Trainer(torch)
    trainer.train()
    yield account(torch)


def loader() -> Job:
    torch = start_torch()
    trainer = Trainer(torch)
    samples = torch.utils.data.TensorDataset(torch.ones(8 * BATCH, WIDTH))
    batches = torch.utils.data.DataLoader(samples, BATCH, num_workers=2, pin_memory=True, timeout=60)
    for (batch,) in batches:
        trainer.batch.copy_(batch, non_blocking=True)
        trainer.step()
    host = dict(torch.cuda.host_memory_stats()) if hasattr(torch.cuda, "host_memory_stats") else {}
    # Where there are both, the second counts only the blocks that are in use.
    pinned = host.get("reserved_bytes.current", host.get("allocated_bytes.current"))
    yield account(torch, pinned=pinned, batch=BATCH * WIDTH * 4)


def collective() -> Job:
    torch = start_torch()
    if not torch.distributed.is_available() or not torch.distributed.is_nccl_available():
        yield {"skip": "this PyTorch has no NCCL"}
        return
    torch.cuda.set_device(0)
    store = torch.distributed.FileStore(os.path.abspath("store"), 1)
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    trainer = Trainer(torch)
    trainer.train()
    torch.distributed.all_reduce(trainer.batch)
    yield account(torch)
    torch.distributed.destroy_process_group()
    yield account(torch)


def too_much(torch: Any, size: int) -> None:
    try:
        block(torch, size)
    except torch.cuda.OutOfMemoryError:
        return
    raise AssertionError(f"the GPU had room for {size} bytes")


def out_of_memory() -> Job:
    torch = start_torch()
    trainer = Trainer(torch)
    trainer.train()
    # More than the GPU has, so that it fails at once and takes nothing from others.
    size = (torch.cuda.get_device_properties(0).total_memory // (2 * MIB) + 512) * 2 * MIB
    too_much(torch, size)
    yield account(torch, requested=size)


def attached() -> Job:
    torch = start_torch(history=False)
    trainer = Trainer(torch)
    trainer.train()
    yield account(torch)
    trainer.train()
    yield account(torch)


def timed() -> Job:
    """Times its steps before the kit attaches, and after."""
    torch = start_torch(history=False)
    is_large = torch.cuda.get_device_properties(0).total_memory > 8 << 30
    trainer = Trainer(torch, 2048, 16, 2048) if is_large else Trainer(torch)
    while True:
        trainer.train(10)
        times = []
        end = time.monotonic() + (2 if is_large else 0.3)
        while time.monotonic() < end:
            start = time.perf_counter()
            trainer.train(5)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / 5)
        yield {"step": statistics.median(times)}


def with_jax() -> Job:
    import jax

    device = jax.devices()[0]
    if device.platform not in ("gpu", "cuda"):
        yield {"skip": "this JAX has no GPU"}
        return
    kept = jax.device_put(jax.numpy.ones(16 * MIB, "float32"), device).block_until_ready()
    yield {"array": kept.nbytes, "pool": (device.memory_stats() or {}).get("pool_bytes")}


def with_cupy() -> Job:
    import cupy

    kept = [cupy.empty(size * MIB, dtype="uint8") for size in (64, 3, 20)]
    del kept[1]
    cupy.get_default_memory_pool().free_all_blocks()
    yield {"pool": cupy.get_default_memory_pool().total_bytes()}


JOBS: dict[str, Callable[[], Job]] = {
    job.__name__: job
    for job in [training, graphs, compiled, asynchronous, loader, collective, out_of_memory, attached, timed]
    + [with_jax, with_cupy]
}


def main() -> None:
    for number, theirs in enumerate(JOBS[sys.argv[1]]()):
        with open("partial", "wb") as out:
            pickle.dump({"pid": os.getpid(), **theirs}, out)
        os.rename("partial", f"{number}.theirs")
        if not sys.stdin.readline():
            break
    # Taking CUDA down can be slow, and is not what is tested.
    os._exit(0)


if __name__ == "__main__":
    main()
