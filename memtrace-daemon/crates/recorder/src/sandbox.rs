//! Keeping clear of seccomp filters, which can kill a process for a system call that its program never makes.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{CWD, Mode, OFlags, openat};

static HAS_FILTER: AtomicBool = AtomicBool::new(false);
static LACKS_CLOCK: AtomicBool = AtomicBool::new(false);

/// Takes note of a system call that the program is about to make through libc.
pub fn note_call(call: i64, [first, second, third]: [u64; 3]) {
    const SET_MODE_STRICT: i32 = libc::SECCOMP_SET_MODE_STRICT as i32;
    const SET_MODE_FILTER: i32 = libc::SECCOMP_SET_MODE_FILTER as i32;
    // libseccomp finds out what the kernel can do with calls that are bound to fail.
    let (sets_filter, is_strict) = match (call, first as i32) {
        (libc::SYS_prctl, libc::PR_SET_SECCOMP) if second as u32 == libc::SECCOMP_MODE_STRICT => (true, true),
        (libc::SYS_seccomp, SET_MODE_STRICT) if second as u32 == 0 => (true, true),
        (libc::SYS_prctl, libc::PR_SET_SECCOMP) | (libc::SYS_seccomp, SET_MODE_FILTER) => (third != 0, false),
        (libc::SYS_prctl, libc::PR_SET_TSC) => (false, true),
        _ => return,
    };
    HAS_FILTER.fetch_or(sets_filter, Relaxed);
    // The strict mode also forbids the instruction that reads the clock.
    LACKS_CLOCK.fetch_or(is_strict, Relaxed);
}

/// Whether reading the clock could kill the process, if that takes a system call or if it doesn't.
pub fn forbids_clock(by_call: bool) -> bool {
    LACKS_CLOCK.load(Relaxed) || (by_call && HAS_FILTER.load(Relaxed))
}

/// Whether the thread has no more than the `known` filters that its command was started with, such as a container's.
///
/// If the program hasn't been seen to add one, this uses only calls that the dynamic linker has made too.
pub fn allows_connecting(known: u32) -> bool {
    !forbids_clock(true) && count_filters().is_some_and(|filters| filters <= known)
}

pub fn number(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn count_filters() -> Option<u32> {
    const KEY: &[u8] = b"Seccomp_filters:\t";
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let status = openat(CWD, c"/proc/thread-self/status", flags, Mode::empty()).ok()?;
    let mut piece = [0; 256];
    let mut line = [0; 32];
    let mut len = 0;
    loop {
        let read = rustix::io::read(&status, &mut piece).ok()?;
        if read == 0 {
            // The kernel has no seccomp.
            return Some(0);
        }
        for &byte in piece.get(..read)? {
            if byte == b'\n' {
                if let Some(digits) = line.get(..len)?.strip_prefix(KEY) {
                    return number(digits);
                }
                len = 0;
            } else if let Some(place) = line.get_mut(len) {
                *place = byte;
                len += 1;
            }
        }
    }
}
