//! The eBPF programs: loading them, their maps, and getting their records out in order.

mod btf;
mod command;
mod drain;
mod faults;
mod functions;
mod load;
mod maps;
mod merge;
mod options;
pub mod perf;
mod priority;
mod programs;
mod recorded;
mod ring;
mod seccomp;
mod skips;
pub mod support;
mod syscalls;
mod tracefs;
mod tracepoints;

pub use self::{
    drain::{Delivery, Drain},
    load::{Attachments, Kernel, ProbePrograms, load},
    maps::{Maps, Refusal},
    merge::{Batch, Merge},
    options::{Options, default_ring_size},
    priority::run_before_other_threads,
    recorded::RecorderRings,
    ring::Ring,
    skips::Skips,
    tracefs::Tracefs,
};
