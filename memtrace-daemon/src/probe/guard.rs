//! Watching a probed file for writers, without waiting for its file system.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
    mpsc,
};

use super::Lease;
use crate::files::{OpenFile, Unreadable};

/// What the checks of one file have found.
#[derive(Default)]
pub struct WriteGuard {
    /// A writer may keep us from taking it for a while.
    lease: OnceLock<Lease>,
    is_overwritten: AtomicBool,
    is_being_checked: AtomicBool,
}

impl WriteGuard {
    /// Takes a lease if it can.
    pub fn new(file: &Arc<OpenFile>) -> Result<Arc<Self>, Unreadable> {
        let lease = file.read(|contents, _| Lease::take(contents))?;
        Ok(Arc::new(Self { lease: lease.map(OnceLock::from).unwrap_or_default(), ..Self::default() }))
    }

    /// Has the pool look at the file, unless it is still doing so. `done` hears when it has.
    pub fn check(self: &Arc<Self>, file: &Arc<OpenFile>, done: mpsc::Sender<()>) {
        if self.is_being_checked.swap(true, Ordering::Relaxed) {
            return;
        }
        let needs_lease = !self.has_lease();
        // Work that has stalled must not keep a writer waiting once the probes are off.
        let guard = Arc::downgrade(self);
        let take_lease = move |contents: &_, _: &_| needs_lease.then(|| Lease::take(contents)).flatten();
        file.post(take_lease, move |result| {
            let Some(guard) = guard.upgrade() else { return };
            match result {
                Ok(lease) => lease.into_iter().for_each(|lease| drop(guard.lease.set(lease))),
                Err(why) => {
                    _ = guard.is_overwritten.fetch_or(why == Unreadable::Overwritten, Ordering::Relaxed)
                }
            }
            guard.is_being_checked.store(false, Ordering::Relaxed);
            let _ = done.send(());
        });
    }

    pub fn has_lease(&self) -> bool {
        self.lease.get().is_some()
    }

    /// Whether the file has been overwritten, or is about to be.
    pub fn has_writer(&self) -> bool {
        self.is_overwritten.load(Ordering::Relaxed) || self.lease.get().is_some_and(Lease::is_wanted)
    }
}
