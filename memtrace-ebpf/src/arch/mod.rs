//! A thread's registers, and what else depends on the processor. Each has a file that defines the same names.

#[cfg(bpf_target_arch = "aarch64")]
mod aarch64;
#[cfg(bpf_target_arch = "x86_64")]
mod x86_64;

#[cfg(bpf_target_arch = "aarch64")]
pub use self::aarch64::*;
#[cfg(bpf_target_arch = "x86_64")]
pub use self::x86_64::*;
