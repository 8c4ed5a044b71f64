//! Setting the recorder up, at a process's first call and at the first after a fork.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{
    arch::Caller,
    bypass,
    connection::{self, Link},
    environment::Environment,
    exact::Recorder,
    lane::Lane,
    linker,
    python::Api,
};

/// The start and the length of the dynamic linker's code.
static LINKER: [AtomicU64; 2] = [const { AtomicU64::new(0) }; _];

/// Connects, if it is time to. Until libc has set up the environment, it is too early.
#[cold]
pub fn connect() -> Option<Link> {
    Environment::own()?;
    if LINKER[1].load(Relaxed) == 0 {
        bypass::is_possible().then_some(())?;
        // Every glibc's dynamic linker defines this, and libc itself doesn't.
        let (_, linker) = linker::next(c"__tls_get_addr")?;
        let code = linker.addresses()?;
        LINKER[0].store(code.start, Relaxed);
        LINKER[1].store(code.end - code.start, Relaxed);
        Api::find_at_start();
    }
    connection::connect::<Recorder>()
}

/// `None` leaves the call to the probes.
#[inline(always)]
pub fn lane(caller: Caller) -> Option<Lane> {
    Lane::of(Link::current().or_else(connect)?, caller)
}

#[inline(always)]
pub fn is_linker(caller: Caller) -> bool {
    caller.return_address().wrapping_sub(LINKER[0].load(Relaxed)) < LINKER[1].load(Relaxed)
}
