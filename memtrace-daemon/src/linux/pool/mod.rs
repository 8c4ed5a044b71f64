//! Threads for work that can block for as long as a traced process likes, such as a read from a dead NFS server.
//!
//! A thread that is stuck in the kernel can't be cancelled. So whoever waits is told that the work has [`Stalled`], the
//! thread is left to finish if it ever does, and more work on the same [`Subject`] is refused until then.

mod scheduler;
mod task;
mod watch;

use std::{
    fs::File,
    sync::{Arc, mpsc},
};

use self::task::Task;
pub use self::{
    scheduler::is_refusing,
    task::{Group, Item, Priority, Subject},
};

/// The work has made no progress for too long, or earlier work on its subject hasn't.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a file system does not answer")]
pub struct Stalled;

/// Starts `work`, and gives `done` its result. If it stalls, `done` gets that error first, and the result if it ever comes.
pub fn post<R: Send + 'static>(
    subject: Subject,
    priority: Priority,
    work: impl FnOnce() -> R + Send + 'static,
    done: impl Fn(Result<R, Stalled>) + Send + Sync + 'static,
) {
    let done = Arc::new(done);
    let on_stall = done.clone();
    scheduler::submit(Task {
        subject,
        priority,
        work: Box::new(move || done(Ok(work()))),
        on_stall: Some(Box::new(move || on_stall(Err(Stalled)))),
    });
}

/// Runs `work`, and waits until it is done or has stalled. On one of the pool's threads, it just runs it, as
/// part of that thread's own subject.
pub fn call<R: Send + 'static>(
    subject: Subject,
    work: impl FnOnce() -> R + Send + 'static,
) -> Result<R, Stalled> {
    if scheduler::is_pool_thread() {
        return Ok(work());
    }
    let (reply, result) = mpsc::channel();
    post(subject, Priority::Normal, work, move |done| drop(reply.send(done)));
    result.recv().unwrap_or(Err(Stalled))
}

/// Closes a file, which waits for its server too. If that has stalled, the file stays open until it answers again.
pub fn close(subject: Subject, file: File) {
    let work = Box::new(move || {
        // If the server has stopped, the thread is to wait here. Unlike the flush of a close, this ends when the daemon exits.
        let _ = rustix::fs::fstatfs(&file);
        drop(file);
    });
    scheduler::submit(Task { subject, priority: Priority::Urgent, work, on_stall: None });
}

#[cfg(test)]
mod tests {
    use std::{
        hint::black_box,
        time::{Duration, Instant},
    };

    use super::*;

    #[test]
    fn stalled_work_is_given_up_and_holds_up_only_its_own_subject() {
        let subject = |inode| Subject { group: Group::Device(u64::MAX), item: Item::File(inode) };
        let (release, released) = mpsc::channel::<u32>();
        let (reply, results) = mpsc::channel();
        post(
            subject(1),
            Priority::Normal,
            move || released.recv().unwrap(),
            move |it| reply.send(it).unwrap(),
        );
        assert_eq!(call(subject(2), || 2), Ok(2));
        assert_eq!(results.recv(), Ok(Err(Stalled)));
        assert_eq!([call(subject(1), || 1), call(subject(2), || 2)], [Err(Stalled), Ok(2)]);

        release.send(7).unwrap();
        assert_eq!(results.recv(), Ok(Ok(7)));
        while call(subject(1), || ()).is_err() {}
    }

    #[test]
    fn a_dead_file_system_takes_only_a_few_threads() {
        let subject = |inode| Subject { group: Group::Device(u64::MAX - 1), item: Item::File(inode) };
        let (started, starts) = mpsc::channel();
        let (reply, results) = mpsc::channel();
        let mut releases = Vec::new();
        for inode in 0..100 {
            let (release, released) = mpsc::channel::<()>();
            releases.push(release);
            let started = started.clone();
            let reply = reply.clone();
            let work = move || started.send(()).map(|()| released.recv()).is_ok();
            post(subject(inode), Priority::Normal, work, move |it| _ = reply.send(it));
        }
        assert!(results.iter().take(100).all(|result| result == Err(Stalled)));
        assert_eq!(starts.try_iter().count(), subject(0).group.max_threads());
    }

    #[test]
    fn long_work_has_not_stalled_and_a_panic_is_no_result() {
        let subject = Subject { group: Group::Device(u64::MAX - 2), item: Item::Any };
        let until = Instant::now() + watch::LONGEST_SLEEP + Duration::from_millis(500);
        assert_eq!(call(subject, move || while black_box(Instant::now()) < until {}), Ok(()));
        assert_eq!(call::<()>(subject, || panic!("on purpose")), Err(Stalled));
    }
}
