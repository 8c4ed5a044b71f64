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
#[path = "x86_64/relocate.rs"]
mod relocate;

macro_rules! when_preloaded {
    ($($item:item)*) => { $(#[cfg(preloaded)] $item)* };
}

when_preloaded! {
    mod bypass;
    mod clock;
    mod connection;
    mod environment;
    mod exact;
    mod exports;
    mod heap;
    mod imports;
    mod lane;
    mod linker;
    mod objects;
    mod python;
    mod ring;
    mod sandbox;
    mod stack;
    mod stamp;
    mod thread;
    mod x86_64;

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        x86_64::abort()
    }
}
