//! The package `memtrace.v1`: memtraced's gRPC service, and the messages that a snapshot is made of.
//!
//! [`file`](mod@file) reads and writes a [`Snapshot`] as a `.memtrace` file. A [`Packed`] is a snapshot that is
//! still compressed as that file has it.
#![expect(clippy::allow_attributes_without_reason, reason = "tonic generates some")]

pub mod file;
mod heap_mode;
mod packed;
mod pieces;
#[doc(hidden)]
pub mod sample;
mod validate;

pub use self::{
    heap_mode::HeapMode,
    packed::{Packed, Packer},
};

tonic::include_proto!("memtrace.v1");

/// Where memtraced serves gRPC unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/memtrace/memtraced.sock";

/// Both programs warn when a [`Tree::overhead_percent`] passes this, unless the user has set a budget.
pub const OVERHEAD_WARNING_PERCENT: f64 = 10.0;

/// The encoded `FileDescriptorSet` of the package, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
