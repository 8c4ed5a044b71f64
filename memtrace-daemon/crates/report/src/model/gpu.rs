//! Finding the GPUs, and their out-of-memory errors, in a snapshot.

use memtrace_proto::{Detail, Domain, Gpu, LibraryShare, Process, Snapshot, detail::Kind};

use super::{frame::base_name, installed::python_package, process::any_has_gap};

/// The N of the device `cuda:N`.
pub fn index(domain: &Domain) -> Option<u8> {
    domain.device.as_deref()?.strip_prefix("cuda:")?.parse().ok()
}

/// Whether the process has used PyTorch's CUDA allocator.
pub fn has_pool(process: &Process) -> bool {
    process.domains.iter().any(|domain| domain.pool.is_some())
}

/// What the driver counts beyond our figure: the process's context, and what we can't see. `None` also where ours is the
/// larger, as it can be with managed memory.
pub fn context_and_unseen(gpu: &Gpu) -> Option<u64> {
    gpu.driver_bytes?.checked_sub(gpu.counted_bytes?)
}

/// A short name for the code that holds a share of a GPU: its file's, or for a module of Python's, its package's.
pub fn library_name(share: &LibraryShare) -> &str {
    let Some(path) = &share.module else { return "unknown code" };
    let name = base_name(path);
    python_package(path).filter(|_| !name.starts_with("lib")).unwrap_or(name)
}

/// PyTorch's name for the action of an allocator's event. `None` if the detail is not an event.
pub fn action_name(detail: &Detail) -> Option<&'static str> {
    Some(match detail.kind() {
        Kind::Alloc => "alloc",
        Kind::FreeRequested => "free_requested",
        Kind::FreeCompleted => "free_completed",
        Kind::SegmentAlloc => "segment_alloc",
        Kind::SegmentFree => "segment_free",
        Kind::SegmentMap => "segment_map",
        Kind::SegmentUnmap => "segment_unmap",
        Kind::Oom => "oom",
        _ => return None,
    })
}

/// An out-of-memory error.
#[derive(Clone, Copy)]
pub struct OutOfMemory<'a> {
    /// The request that failed.
    pub request: &'a Detail,
    /// The stacks that held memory at that moment, largest first.
    pub holders: &'a [Detail],
}

pub fn out_of_memory_errors(snapshot: &Snapshot) -> impl Iterator<Item = OutOfMemory<'_>> {
    // In the list of details, an error's holders directly follow it.
    let runs = snapshot.details.chunk_by(|_, next| next.kind() == Kind::LiveAtError);
    runs.filter_map(<[Detail]>::split_first)
        .filter(|(first, _)| first.kind() == Kind::Error)
        .map(|(request, holders)| OutOfMemory { request, holders })
}

/// A sentence to append to an error about a missing GPU, if a late attach could be the cause. Otherwise empty.
pub fn late_attach_hint(snapshot: &Snapshot) -> &'static str {
    if any_has_gap(&snapshot.processes, "attached_late") {
        ". After an attach, what was allocated before it shows only in PyTorch's totals"
    } else {
        ""
    }
}

/// Whether some of what counts as free may be in private pools, since their segments are older than the trace.
pub fn may_hide_private_pools(pool: &memtrace_proto::Pool) -> bool {
    pool.unseen_reserved_bytes > 0
}
