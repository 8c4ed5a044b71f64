//! End-to-end tests: the real programs, tracing real processes. They need root; `cargo xtask test` sees to that
//! and to the outside tools.

#[macro_use]
mod support;

mod allocators;
mod attach;
mod command;
mod cuda;
mod errors;
mod fast;
mod faults;
mod files;
mod findings;
mod fleet;
mod foresight;
mod free_and_copied;
mod grpc;
mod guest;
mod heap;
mod held_files;
mod limits;
mod names;
mod page;
mod paging;
mod preemption;
mod python;
mod reports;
mod stacks;
mod tree;
mod uncounted;
