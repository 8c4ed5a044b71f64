//! Whether the daemon works: none of its threads has panicked, and the engine gets on with its records.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use memtrace_core::SECOND;

use super::clock;

/// The engine has a round ten times a second, and no step of its own takes nearly this long.
const STALLED_AFTER: u64 = 10 * SECOND;

#[derive(Debug)]
struct State {
    /// The name of the first thread that has panicked.
    failed: OnceLock<String>,
    last_progress: AtomicU64,
}

#[derive(Clone, Debug)]
pub struct Health(Arc<State>);

impl Health {
    pub fn new() -> Self {
        Self(Arc::new(State { failed: OnceLock::new(), last_progress: clock::now().into() }))
    }

    /// Starts a thread that the daemon can't do without.
    pub fn spawn(&self, name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let health = self.clone();
        thread::Builder::new().name(name.into()).spawn(move || health.guard(run)).map(drop)
    }

    /// Runs one piece of such a thread's work. If it panics, the daemon has failed, but the thread can still help to
    /// save the books and to take the probes off.
    pub fn guard(&self, work: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.0.failed.get_or_init(|| thread::current().name().unwrap_or_default().into());
        }
    }

    /// The name of the thread that has panicked, if one has.
    pub fn failed_thread(&self) -> Option<&str> {
        self.0.failed.get().map(String::as_str)
    }

    pub fn note_progress(&self) {
        self.0.last_progress.store(clock::now(), Ordering::Relaxed);
    }

    pub fn is_working(&self) -> bool {
        self.is_working_at(clock::now())
    }

    fn is_working_at(&self, time: u64) -> bool {
        self.failed_thread().is_none() && time < self.0.last_progress.load(Ordering::Relaxed) + STALLED_AFTER
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::worker::Worker;

    #[test]
    fn an_engine_that_makes_no_progress_is_not_working() {
        let health = Health::new();
        let started = health.0.last_progress.load(Ordering::Relaxed);
        assert_eq!([1, 11].map(|seconds| health.is_working_at(started + seconds * SECOND)), [true, false]);
    }

    #[test]
    fn a_worker_that_panics_fails_the_daemon_and_keeps_its_state() {
        let health = Health::new();
        let (worker, inbox) = Worker::new();
        inbox.start("books", &health, || 7).unwrap();
        assert!(worker.call(|_| panic!("on purpose")).is_err());
        assert_eq!(worker.call(|state| *state).unwrap(), 7);
        assert_eq!((health.failed_thread(), health.is_working()), (Some("books"), false));
    }
}
