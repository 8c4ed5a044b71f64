//! The package `memtrace.v1`: memtraced's gRPC service, and the messages that a snapshot is made of.
#![expect(clippy::allow_attributes_without_reason, reason = "tonic generates some")]

mod pieces;

tonic::include_proto!("memtrace.v1");

/// The encoded `FileDescriptorSet` of the package, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
