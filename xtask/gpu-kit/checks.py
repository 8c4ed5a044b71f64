"""Comparing memtrace's figures with a job's own. A check returns a few words, or raises `Failure`."""

from __future__ import annotations

from typing import Any

from session import Checkpoint, Failure, Skip

MIB = 1 << 20

# These say that calls were missed. The others are about names and stacks, or are expected.
SERIOUS_GAPS = {"lost_events", "probed_late", "allocator_not_probed"}

# A context with its libraries' kernels takes 0.3 to 1.5 GiB.
MAX_CONTEXT = 3 << 30


def mib(size: int) -> str:
    return f"{size / MIB:.1f} MiB"


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def same(what: str, ours: object, theirs: object) -> None:
    if isinstance(ours, list) and isinstance(theirs, list) and ours != theirs:
        for index, (one, other) in enumerate(zip(ours, theirs)):
            require(one == other, f"{what} {index}: ours {one}, theirs {other}")
        raise Failure(f"{what}: we have {len(ours)}, they have {len(theirs)}")
    require(ours == theirs, f"{what}: ours {ours}, theirs {theirs}")


def totals(point: Checkpoint) -> str:
    ours = point.domain("torch")
    stats = point.theirs["stats"]
    same("allocated", ours["live_bytes"], stats["allocated_bytes.all.current"])
    same("reserved", ours["reserved_bytes"], stats["reserved_bytes.all.current"])
    return f"{ours['live_bytes']} allocated, {ours['reserved_bytes']} reserved"


def segments(snapshot: dict[str, Any]) -> list[Any]:
    keys = ["device", "address", "total_size", "stream", "allocated_size", "requested_size"]
    return sorted(
        [
            *(segment[key] for key in keys),
            tuple(segment.get("segment_pool_id", (0, 0))),
            [(block["size"], block["state"]) for block in segment["blocks"]],
        ]
        for segment in snapshot["segments"]
    )


def events(snapshot: dict[str, Any]) -> list[Any]:
    changes = [it for it in snapshot["device_traces"][0] if it["action"] not in ("snapshot", "annotate")]
    return [[it.get(key) for key in ("action", "addr", "size", "stream")] for it in changes]


def free_blocks(point: Checkpoint, *, private: bool) -> list[int]:
    return [
        block["size"]
        for segment in point.theirs["snapshot"]["segments"]
        if any(segment.get("segment_pool_id", ())) == private
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]


def to_the_byte(point: Checkpoint, *, with_peak: bool = True) -> str:
    """Against `memory_stats()` and `_snapshot()`."""
    summary = totals(point)
    ours = point.domain("torch")
    stats = point.theirs["stats"]
    theirs = point.theirs["snapshot"]
    if with_peak:
        same("peak", ours["peak_bytes"], stats["allocated_bytes.all.peak"])
    same("ever allocated", ours["allocated_bytes"], stats["allocated_bytes.all.allocated"])
    same("unseen", ours["unseen_bytes"], 0)
    has_pools = any(any(it.get("segment_pool_id", ())) for it in theirs["segments"])
    is_old = [int(it) for it in point.theirs["version"].split(".")[:2]] < [2, 10]
    if has_pools and is_old and ours["private_pool_bytes"] is None:
        raise Skip("this PyTorch doesn't name its pools")
    export = point.export or {}
    same("segment", segments(export), segments(theirs))
    same("event", events(export), events(theirs))
    free = free_blocks(point, private=False)
    same("unused in private pools", ours["private_pool_bytes"] or 0, sum(free_blocks(point, private=True)))
    same("free", ours["free_bytes"], sum(free))
    same("largest free", ours["largest_free_bytes"], max(free, default=0))
    return f"{summary}, {len(events(theirs))} events"


def expandable(point: Checkpoint) -> str:
    if not any(it.get("is_expandable") for it in point.theirs["snapshot"]["segments"]):
        raise Skip("PyTorch has not made expandable segments here")
    return to_the_byte(point)


def private_pools(point: Checkpoint) -> str:
    require(free_blocks(point, private=True), "PyTorch has no free block in a private pool")
    return f"{to_the_byte(point)}, {mib(point.domain('torch')['private_pool_bytes'])} unused in private pools"


def frames(stack: dict[str, Any], key: str) -> list[str]:
    return [frame[key] or "" for frame in stack["frames"]]


def whole(point: Checkpoint) -> str:
    """No call was missed, and every block leads to a line of the job."""
    serious = [gap for gap in point.process["gaps"] if gap["kind"] in SERIOUS_GAPS]
    require(not serious, "; ".join(gap["detail"] for gap in serious))
    # The backward pass runs on a thread that has no Python.
    in_job = [it for it in point.domain("torch")["stacks"] if "step" in frames(it, "function")]
    require(in_job, "no stack passes through the job's function `step`")
    return f"gaps: {', '.join(point.gaps())}"


def counted_once(point: Checkpoint) -> str:
    """The calls to CUDA add up to PyTorch's segments and what is outside them, all on cuda:0."""
    on_its_device(point)
    ours = point.domain("torch")
    same("live in cuda", point.domain("cuda")["live_bytes"], ours["reserved_bytes"] + ours["outside_bytes"])
    return f"outside PyTorch: {libraries(point)}"


def on_its_device(point: Checkpoint) -> None:
    elsewhere = [it for it in point.process["gpus"] if it["device"] != "cuda:0" and it["counted_bytes"]]
    require(not elsewhere, f"memory that is not on cuda:0: {elsewhere}")


def libraries(point: Checkpoint) -> str:
    return ", ".join(f"{it['library']} {mib(it['bytes'])}" for it in point.gpu()["outside"]) or "nothing"


def physical(point: Checkpoint) -> str:
    gpu = point.gpu()
    if not point.theirs["uuid"]:
        raise Skip("this PyTorch doesn't tell a device's UUID")
    same("UUID", gpu["uuid"], "GPU-" + point.theirs["uuid"].removeprefix("GPU-"))
    require(gpu["index"] is not None, "it has no index, so NVML did not load or doesn't list this UUID")
    return f"GPU {gpu['index']}, {gpu['uuid']}"


def context(point: Checkpoint) -> int:
    gpu = point.gpu()
    require(gpu["driver_bytes"] is not None, "NVML has no figure for this pid, as in a pid namespace")
    rest: int = gpu["driver_bytes"] - gpu["counted_bytes"]
    require(0 <= rest <= MAX_CONTEXT, f"NVML says {gpu['driver_bytes']}, and we count {gpu['counted_bytes']}")
    return rest


def against_nvml(before: Checkpoint, after: Checkpoint) -> str:
    """What we don't count stays the same when the job allocates more."""
    growth = after.gpu()["counted_bytes"] - before.gpu()["counted_bytes"]
    require(growth >= 200 * MIB, f"we count only {mib(growth)} more after 256 MiB were allocated")
    rests = context(before), context(after)
    require(
        abs(rests[1] - rests[0]) <= 4 * MIB, f"the difference went from {mib(rests[0])} to {mib(rests[1])}"
    )
    return f"NVML {mib(after.gpu()['driver_bytes'])}, of which the context and unseen {mib(rests[1])}"


def live_from(domain: dict[str, Any], library: str) -> list[dict[str, Any]]:
    """The stacks whose innermost frames have the library."""
    return [it for it in domain["stacks"] if any(library in name for name in frames(it, "module")[:12])]


def asynchronous(point: Checkpoint) -> str:
    require("torch_degraded" in point.gaps(), f"no gap says that the cache is not used: {point.gaps()}")
    on_its_device(point)
    stacks = live_from(point.domain("cuda"), "libc10_cuda")
    ours = sum(it["live_bytes"] for it in stacks)
    theirs = point.theirs["stats"]["allocated_bytes.all.current"]
    # The figure is the driver's, which may round each block up.
    rounding = 512 * sum(it["live_count"] for it in stacks)
    require(0 < ours <= theirs <= ours + rounding, f"allocated: ours {ours}, theirs {theirs}")
    return f"ours {ours}, theirs {theirs}"


def pinned(point: Checkpoint) -> str:
    to_the_byte(point)
    ours = sum(it["live_bytes"] for it in live_from(point.domain("pinned", None), "libtorch_cuda"))
    require(ours >= point.theirs["batch"], f"only {ours} bytes are pinned")
    if point.theirs["pinned"]:
        same("pinned", ours, point.theirs["pinned"])
    return f"ours {ours}, theirs {point.theirs['pinned']}"


def collective(point: Checkpoint) -> str:
    to_the_byte(point)
    summary = counted_once(point)
    require(point.domain("torch")["outside_bytes"], "we saw none of NCCL's memory")
    return summary


def collective_ended(before: Checkpoint, after: Checkpoint) -> str:
    held, left = (it.domain("torch")["outside_bytes"] for it in (before, after))
    require(None not in (held, left), "some memory is on an unknown device")
    # A few small buffers are kept for the next group.
    require(left <= held // 2, f"of {mib(held)}, we say that this is left: {libraries(after)}")
    return f"{mib(held)} before, {mib(left)} after"


def out_of_memory(point: Checkpoint) -> str:
    to_the_byte(point)
    errors = point.domain("torch")["out_of_memory"]
    same("errors", len(errors), point.theirs["stats"]["num_ooms"])
    same("requested", errors[0]["requested_bytes"], point.theirs["requested"])
    require("too_much" in frames(errors[0], "function"), "its stack lacks the job's function `too_much`")
    return f"{mib(errors[0]['requested_bytes'])} asked for"


def late(point: Checkpoint) -> str:
    summary = totals(point)
    ours = point.domain("torch")
    require(0 < ours["unseen_bytes"] < ours["live_bytes"], f"{ours['unseen_bytes']} bytes are unseen")
    exported = (point.export or {})["segments"]
    same("reserved in the export", sum(it["total_size"] for it in exported), ours["reserved_bytes"])
    same("allocated in the export", sum(it["allocated_size"] for it in exported), ours["live_bytes"])
    return f"{summary}, {ours['unseen_bytes']} unseen"


def jax(point: Checkpoint) -> str:
    on_its_device(point)
    ours = point.domain("cuda")["live_bytes"]
    least = max(point.theirs["array"], point.theirs["pool"] or 0)
    require(least <= ours <= least + 256 * MIB, f"ours {ours}; theirs {point.theirs}; {libraries(point)}")
    return f"ours {ours}, its pool {point.theirs['pool']}: {libraries(point)}"


def cupy(point: Checkpoint) -> str:
    on_its_device(point)
    same("its pool", point.domain("cuda")["live_bytes"], point.theirs["pool"])
    require("cupy" in libraries(point), f"it is charged to {libraries(point)}")
    return libraries(point)
