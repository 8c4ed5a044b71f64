//! Questions about a snapshot's processes, domains and frames, and sums of their figures.
//!
//! The data itself is `memtrace_proto`'s messages, which `proto/memtrace/v1/snapshot.proto` describes.

pub mod domain;
pub mod frame;
mod gap;
pub mod gpu;
pub mod installed;
#[cfg(test)]
pub mod made_up;
pub mod noise;
pub mod own;
pub mod past;
pub mod pool;
pub mod process;
pub mod steps;
pub mod sum;
pub mod symbol;
pub mod timeline;
pub mod view;
