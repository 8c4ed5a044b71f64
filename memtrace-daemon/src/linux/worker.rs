//! A thread that owns some state and runs jobs on it, in order.

use std::{io, sync::mpsc, time::Duration};

use super::health::Health;

/// Work for the owner of a `T`.
pub type Job<T> = Box<dyn FnOnce(&mut T) + Send>;

/// A job has panicked, or the thread that it was meant for.
#[derive(Debug, thiserror::Error)]
#[error("one of memtraced's threads has stopped; its log says why. Restart memtraced")]
pub struct Stopped;

/// A handle to such a thread.
pub struct Worker<T>(mpsc::Sender<Job<T>>);

/// The other end of a [`Worker`] whose thread has not started. Jobs wait in it.
pub struct Inbox<T>(mpsc::Receiver<Job<T>>);

impl<T> Clone for Worker<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: 'static> Worker<T> {
    pub fn new() -> (Self, Inbox<T>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), Inbox(receiver))
    }

    /// Queues a job.
    pub fn post(&self, job: Job<T>) {
        // Whoever waits on a stopped thread finds out from `call`.
        let _ = self.0.send(job);
    }

    /// Runs `work` after all the jobs that are queued.
    pub fn call<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut T) -> R + Send + 'static,
    ) -> Result<R, Stopped> {
        self.start(work).recv().map_err(|_| Stopped)
    }

    /// The same, but `None` if it is not done within `patience`. It still runs then.
    pub fn call_within<R: Send + 'static>(
        &self,
        patience: Duration,
        work: impl FnOnce(&mut T) -> R + Send + 'static,
    ) -> Option<R> {
        self.start(work).recv_timeout(patience).ok()
    }

    fn start<R: Send + 'static>(&self, work: impl FnOnce(&mut T) -> R + Send + 'static) -> mpsc::Receiver<R> {
        let (reply, result) = mpsc::sync_channel(1);
        self.post(Box::new(move |state| drop(reply.send(work(state)))));
        result
    }
}

impl<T: 'static> Inbox<T> {
    /// Starts the thread. Its state is made there, so it need not be `Send`.
    pub fn start(
        self,
        name: &str,
        health: &Health,
        state: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<()> {
        let shared = health.clone();
        health.spawn(name, move || {
            let mut state = state();
            for job in self.0 {
                shared.guard(|| job(&mut state));
            }
        })
    }
}
