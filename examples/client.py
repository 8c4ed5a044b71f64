"""Prints the three stacks that hold the most of the heap, through memtraced's gRPC service.

Usage: client.py [SOCKET]. docs/grpc.md says how to generate the modules that it imports.
"""

import sys

import grpc
from memtrace.v1 import memtrace_pb2, memtrace_pb2_grpc, snapshot_pb2


def fetch_snapshot(socket: str) -> snapshot_pb2.Snapshot:
    # By default grpc sends the socket's path as the authority, which is not a valid one.
    options = [("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix:{socket}", options=options) as channel:
        snapshot = snapshot_pb2.Snapshot()
        for piece in memtrace_pb2_grpc.MemtraceStub(channel).GetSnapshot(memtrace_pb2.GetSnapshotRequest()):
            snapshot.MergeFrom(piece)
        return snapshot


def main() -> None:
    snapshot = fetch_snapshot(sys.argv[1] if len(sys.argv) > 1 else "/run/memtrace/memtraced.sock")
    # Domains are layers over the same bytes, so they are ranked one at a time.
    heap = [it for it in snapshot.usages if snapshot.processes[it.process].domains[it.domain].name == "heap"]
    for usage in sorted(heap, key=lambda usage: -usage.counters.live_bytes)[:3]:
        frames = [snapshot.frames[index] for index in snapshot.stacks[usage.stack].frames]
        # The names come from the traced process, so they are printed with their escapes.
        functions = [frame.function or "?" for frame in frames[:4]]
        print(snapshot.processes[usage.process].pid, usage.counters.live_bytes, functions)


if __name__ == "__main__":
    main()
