//! Surviving a mapped file that shrinks.
//!
//! The files that names come from are mapped, and their owners can truncate them at any time. Touching a page that is
//! gone raises SIGBUS, which would end the daemon and its trace. So the page is replaced with zeros, and whatever
//! was worked out from it is thrown away.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Once,
        atomic::{AtomicUsize, Ordering, compiler_fence},
    },
};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static PAGE_SIZE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// While this thread is guarded: whether a page has been replaced.
    static FAULTED: Cell<Option<bool>> = const { Cell::new(None) };
}

extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. The page is one that could not be read anyway, and both calls are
    // plain system calls.
    unsafe {
        let len = PAGE_SIZE.load(Ordering::Relaxed);
        let page = (*info).si_addr().map_addr(|address| address & !(len - 1));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        if FAULTED.get().is_some() && libc::mmap(page, len, libc::PROT_READ, flags, -1, 0) == page {
            FAULTED.set(Some(true));
        } else {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
        }
    }
}

/// The result of `read`, unless it touched a page that was gone, or panicked over a file's contents.
pub fn guarded<T>(read: impl FnOnce() -> T) -> Option<T> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        PAGE_SIZE.store(procfs::page_size() as usize, Ordering::Relaxed);
        let action = SigAction::new(SigHandler::SigAction(on_fault), SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler is safe at any point.
        let _ = unsafe { sigaction(Signal::SIGBUS, &action) };
    });
    FAULTED.set(Some(false));
    // The compiler can't see that a read may run the handler.
    compiler_fence(Ordering::SeqCst);
    let result = catch_unwind(AssertUnwindSafe(read));
    compiler_fence(Ordering::SeqCst);
    let faulted = FAULTED.take() == Some(true);
    result.ok().filter(|_| !faulted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_from_a_truncated_file_gives_nothing() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(8192).unwrap();
        let map = memmap2::MmapRaw::map_raw(&file).unwrap();
        // SAFETY: the offset is inside the mapping.
        let read = || unsafe { map.as_ptr().add(5000).read_volatile() };
        assert_eq!(guarded(read), Some(0));
        file.set_len(0).unwrap();
        assert_eq!(guarded(read), None);
    }
}
