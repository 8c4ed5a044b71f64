//! memtrace's eBPF programs. The daemon's build script compiles this crate and embeds the result; for any
//! other target it is empty.
//!
//! The programs are in `allocator` (uprobes), and in `lifecycle`, `syscall_hooks`, `new_pages` and `arch`. They take
//! stacks with `walk` and `python`, keep their scratch space in `thread`, and send records through `ring`.
//! `memtrace_common` defines those records, and the words image, books and space.
//!
//! Much of the code is shaped by the kernel's verifier, which differs between versions. A program has 512 bytes of
//! stack, so large values live in maps, and an `inline` attribute decides which functions share a frame. After any
//! change, load the programs on every kernel with `cargo xtask vm --core`.
#![cfg_attr(target_arch = "bpf", no_std)]
#![cfg(target_arch = "bpf")]
// This target has no stable atomics.
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the atomic add is an intrinsic")]

mod allocator;
mod arch;
mod copy;
mod fault;
mod kernel;
mod lifecycle;
mod mapping;
mod maps;
mod meter;
mod mman;
mod new_pages;
mod outcome;
mod paging;
mod preemption;
mod python;
mod recorder;
mod report;
mod ring;
mod rules;
mod samples;
mod sent;
mod syscall_hooks;
mod syscalls;
mod tasks;
mod thread;
mod user;
mod walk;
mod window;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
