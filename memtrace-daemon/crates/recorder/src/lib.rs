//! The library that `--fast` preloads into a command, to record its heap with no traps. The daemon's build script
//! compiles it with `--cfg preloaded` and embeds the result; without that it is empty.
//!
//! It takes the place of malloc and its kin (`heap`), and enters the real ones just behind their breakpoints (`bypass`). The
//! probes stay on, so whatever it doesn't see, or can't do safely, is left to them: it then makes a plain call.
//!
//! It runs inside malloc, in somebody else's program. So it allocates nothing, takes no lock, leaves errno alone, and makes
//! no system call once it has connected (`connection`). It asks nothing of the C library that an old one lacks.
#![cfg_attr(preloaded, no_std)]
#![cfg_attr(preloaded, feature(linkage, thread_local))]

#[cfg(all(test, not(preloaded)))]
#[path = "arch/aarch64/relocate.rs"]
mod relocate_aarch64;
#[cfg(all(test, not(preloaded), target_arch = "x86_64"))]
#[path = "arch/x86_64/relocate.rs"]
mod relocate_x86_64;

#[cfg(preloaded)]
mod arch;
#[cfg(preloaded)]
mod bypass;
#[cfg(preloaded)]
mod clock;
#[cfg(preloaded)]
mod connection;
#[cfg(preloaded)]
mod environment;
#[cfg(preloaded)]
mod exact;
#[cfg(preloaded)]
mod exports;
#[cfg(preloaded)]
mod heap;
#[cfg(preloaded)]
mod imports;
#[cfg(preloaded)]
mod lane;
#[cfg(preloaded)]
mod linker;
#[cfg(preloaded)]
mod objects;
#[cfg(preloaded)]
mod python;
#[cfg(preloaded)]
mod ring;
#[cfg(preloaded)]
mod sandbox;
#[cfg(preloaded)]
mod stack;
#[cfg(preloaded)]
mod stamp;
#[cfg(preloaded)]
mod start;
#[cfg(preloaded)]
mod thread;

#[cfg(preloaded)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    arch::abort()
}
