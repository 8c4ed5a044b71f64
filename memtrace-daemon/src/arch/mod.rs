//! What depends on the processor: its instructions, and the names that the kernel and the dynamic linker have for it.
//!
//! Each has a file that defines the same names.

#[cfg(any(test, target_arch = "aarch64"))]
#[cfg_attr(not(target_arch = "aarch64"), expect(dead_code, reason = "only its tests run here"))]
mod aarch64;
mod shared;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::*;
pub use self::shared::FaultHook;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;
