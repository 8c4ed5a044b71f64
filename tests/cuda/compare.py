"""Checks our JSON, pickle and trace against theirs.pickle, and has PyTorch's own tool read our pickle."""

import json
import pathlib
import pickle
import runpy
import sysconfig

theirs, stats = pickle.loads(pathlib.Path("theirs.pickle").read_bytes())
ours = pickle.loads(pathlib.Path("ours.pickle").read_bytes())
process = json.loads(pathlib.Path("ours.json").read_text())["processes"][0]
trace = json.loads(pathlib.Path("ours.trace").read_text())["traceEvents"]
degraded = any(gap["kind"] == "torch_degraded" for gap in process["gaps"])


def same(found, expected):
    assert found == expected, f"\nours:   {found}\ntheirs: {expected}"


def events(snapshot, device):
    # With no trace we can't know when a free completes, or the device's free bytes.
    skipped = ["snapshot"] + (["free_completed", "oom"] if degraded else [])
    keys = ["action", "addr", "device_free", "size", "stream"]
    return [
        [it.get(key) for key in keys]
        for it in snapshot["device_traces"][device]
        if it["action"] not in skipped
    ]


def segments(snapshot):
    keys = ["device", "address", "total_size", "stream", "allocated_size", "requested_size", "segment_type"]
    tiles = [[(block["size"], block["state"]) for block in it["blocks"]] for it in snapshot["segments"]]
    return sorted(zip([[it[key] for key in keys] for it in snapshot["segments"]], tiles))


for device, stat in enumerate(stats):
    [domain] = [
        it for it in process["domains"] if (it["domain"], it["device"]) == ("torch", f"cuda:{device}")
    ]
    same(
        [domain[f"{key}_bytes"] for key in ["live", "peak", "allocated", "reserved", "outside", "unseen"]],
        [stat[f"allocated_bytes.all.{key}"] for key in ["current", "peak", "allocated"]]
        + [stat["reserved_bytes.all.current"], 0, 0],
    )
    same(len(domain["out_of_memory"]), stat["num_ooms"])
    blocks = [block for it in theirs["segments"] if it["device"] == device for block in it["blocks"]]
    free = [block["size"] for block in blocks if block["state"] == "inactive"]
    same((domain["free_bytes"], domain["largest_free_bytes"]), (sum(free), max(free)))
    assert len(events(theirs, device)) > 10
    same(events(ours, device), events(theirs, device))

    marks = [it["args"] for it in trace if it["name"] == "[memory]" and it["args"]["Device Id"] == device]
    running = 0
    for mark in marks:
        running += mark["Bytes"]
        same((mark["Total Allocated"], mark["Device Type"]), (running, 1))
    same(running, stat["allocated_bytes.all.current"])
    same(max(mark["Total Reserved"] for mark in marks), stat["reserved_bytes.all.peak"])
    same(
        max(it["args"]["bytes"] for it in trace if it["name"] == f"torch cuda:{device}"), domain["peak_bytes"]
    )
same(segments(ours), segments(theirs))

viz = runpy.run_path(sysconfig.get_path("purelib") + "/torch/cuda/_memory_viz.py")
same(viz["segsum"](ours).splitlines()[-3:], viz["segsum"](theirs).splitlines()[-3:])
assert "cudaFree" in viz["trace"](ours) or any(it["is_expandable"] for it in ours["segments"])
flames = viz["memory"](ours, format_flamegraph=lambda lines: lines)
assert "allocator.py" in flames and ":weights" in flames and "at::" in flames, flames
