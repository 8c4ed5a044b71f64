//! What depends on the processor, above all one step of a stack walk. The kernel, the recorder and the daemon run this
//! same code.
//!
//! Each processor has a file that defines the same names. Both are compiled for the tests, whatever the machine.

#[cfg(any(test, target_arch = "aarch64", bpf_target_arch = "aarch64"))]
pub mod aarch64;
pub mod base;
mod hijacks;
pub mod instruction;
mod memory;
mod step;
#[cfg(any(test, not(any(target_arch = "aarch64", bpf_target_arch = "aarch64"))))]
pub mod x86_64;

#[cfg(any(target_arch = "aarch64", bpf_target_arch = "aarch64"))]
use self::aarch64 as native;
#[cfg(not(any(target_arch = "aarch64", bpf_target_arch = "aarch64")))]
use self::x86_64 as native;
pub use self::{
    hijacks::{Hijacks, MAX_HIJACKS},
    memory::Memory,
    native::{ADDRESS_LIMIT, LARGEST_PAGE, Registers, Rule, is_thread_at, ucontext, unsigned},
    step::step,
};
