//! memtrace's eBPF programs. The daemon's build script compiles this crate and embeds the result; for any
//! other target it is empty.
//!
//! The probes are in `lifecycle`, `tasks`, `syscalls`, `faults`, `allocator` and `report`. The other modules serve them.
#![cfg_attr(target_arch = "bpf", no_std)]
#![cfg(target_arch = "bpf")]
// This target has no stable atomics.
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "see above")]

mod allocator;
mod copy;
mod faults;
mod kernel;
mod lifecycle;
mod mapping;
mod maps;
mod meter;
mod outcome;
mod paging;
mod preemption;
mod python;
mod report;
mod ring;
mod rules;
mod samples;
mod sent;
mod syscalls;
mod tasks;
mod thread;
mod walk;
mod x86_64;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
