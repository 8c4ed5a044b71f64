//! The kernel's clock, straight from the vDSO: libc's function can be replaced by one that fakes the time.

use core::{
    mem::MaybeUninit,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{arch, linker};

static CLOCK_GETTIME: AtomicU64 = AtomicU64::new(0);

/// Must have succeeded before [`now`] is called.
pub fn find() -> Option<()> {
    if CLOCK_GETTIME.load(Relaxed) == 0 {
        let vdso = linker::objects().find(|object| object.path() == c"linux-vdso.so.1")?;
        CLOCK_GETTIME.store(vdso.symbol(arch::CLOCK_GETTIME)?, Relaxed);
    }
    Some(())
}

/// `CLOCK_MONOTONIC`, in nanoseconds. The vDSO reads it only after all earlier loads, so an effect is never stamped
/// before its cause.
#[inline(always)]
pub fn now() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// The same as of the kernel's last tick, which is much quicker.
#[inline(always)]
pub fn coarse() -> u64 {
    read(libc::CLOCK_MONOTONIC_COARSE)
}

#[inline(always)]
fn read(clock: libc::clockid_t) -> u64 {
    type Function = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> i32;
    let mut time = MaybeUninit::uninit();
    // SAFETY: it is that function, which can't fail for this clock.
    let time = unsafe {
        core::mem::transmute::<u64, Function>(CLOCK_GETTIME.load(Relaxed))(clock, time.as_mut_ptr());
        time.assume_init()
    };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
