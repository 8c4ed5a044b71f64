//! What the eBPF programs, the recorder and the daemon share: the records in the rings, the values in the maps, and the
//! logic that runs in the kernel, written so that it can be tested on the host.
//!
//! Every type that crosses the boundary is `repr(C)` and [`bytemuck::Pod`], so it has no hidden padding. For the same
//! reason a field that holds one of several choices is an integer, with a module of constants, and not an enum.
//!
//! Three ids appear throughout, and are defined in [`maps::Process`]:
//!
//! - An *image* is one run of one program, from a fork or an exec to the next exec or the exit.
//! - A process's *books* are the image that its allocations are counted under: its own, or after vfork its parent's.
//! - A *space* is one layout of a process's code, by which unwind rules are cached.
#![cfg_attr(not(test), no_std)]

pub mod arch;
pub mod calls;
#[cfg(feature = "dwarf")]
pub mod dwarf;
pub mod end;
pub mod hash;
pub mod maps;
pub mod offsets;
pub mod page_rules;
pub mod paging;
pub mod python;
pub mod record;
pub mod recorder;
pub mod site;

/// The name under which the first release has it.
#[cfg(target_arch = "x86_64")]
pub use arch as x86_64;

/// The most native frames, and the most Python frames, that one stack holds.
pub const MAX_FRAMES: usize = 256;

/// The smallest size that a kernel's pages can have. Stacks are read, and resident memory is sampled and counted, in these
/// units on every machine.
pub const PAGE_SIZE: usize = 4096;

/// How much of a stack is copied to the daemon when the kernel lacks a rule for one of its frames.
pub const MAX_STACK_COPY: usize = 128 * 1024;
