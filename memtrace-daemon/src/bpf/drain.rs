//! The thread that empties the rings. It only copies, so nothing that the daemon does can hold it up.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    eventfd::{EfdFlags, EventFd},
};

use super::{merge::Batch, recorded::RecorderRings, ring::Ring, run_before_other_threads};
use crate::linux::{clock, health::Health};

/// The longest that a record waits when nothing wakes us.
const ROUND_MILLISECONDS: u16 = 100;

/// The part of the backlog that the recorders' entries may take. A recorder waits for room, where a probe can't.
const RECORDED_SHARE: usize = 8;

/// For how long the recorders are told to wait for an engine that takes nothing, in nanoseconds.
const MAX_HOLD_UP: u64 = 5_000_000_000;

/// The weight of the parcels that have not been dropped.
#[derive(Default)]
struct Backlog {
    all: AtomicUsize,
    recorded: AtomicUsize,
}

/// What the thread passes on.
pub enum Delivery<M> {
    Records(Parcel),
    /// A message, after all the records that were committed before it was posted.
    Message(M),
}

/// A batch that counts towards the backlog until it is dropped.
pub struct Parcel {
    pub batch: Batch,
    backlog: Arc<Backlog>,
}

impl Drop for Parcel {
    fn drop(&mut self) {
        self.backlog.all.fetch_sub(self.batch.weight(), Ordering::Relaxed);
        self.backlog.recorded.fetch_sub(self.batch.weight_of_chunks(), Ordering::Relaxed);
    }
}

/// A handle for posting messages in between the records.
pub struct Drain<M> {
    messages: mpsc::Sender<M>,
    wake: Arc<EventFd>,
}

impl<M> Clone for Drain<M> {
    fn clone(&self) -> Self {
        Self { messages: self.messages.clone(), wake: self.wake.clone() }
    }
}

impl<M: Send + 'static> Drain<M> {
    /// With `max_backlog` bytes waiting for the reader it stops draining, and the programs start to shed load.
    pub fn start(
        rings: Vec<Ring>,
        recorders: RecorderRings,
        max_backlog: usize,
        health: &Health,
    ) -> io::Result<(Self, crossbeam_channel::Receiver<Delivery<M>>)> {
        let wake = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // By edge, because a ring that is in use is never empty for long.
        let on_wake = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        epoll.add(&*wake, on_wake)?;
        for ring in &rings {
            epoll.add(ring, on_wake)?;
        }
        let (messages, posted) = mpsc::channel();
        let (deliveries, delivered) = crossbeam_channel::unbounded();
        health
            .spawn("drain", move || _ = run(rings, recorders, max_backlog, &epoll, &posted, &deliveries))?;
        Ok((Self { messages, wake }, delivered))
    }

    pub fn post(&self, message: M) {
        if self.messages.send(message).is_ok() {
            // If this fails, the message goes with the next round.
            let _ = self.wake.write(1);
        }
    }
}

/// Returns when the reader is gone.
fn run<M>(
    mut rings: Vec<Ring>,
    mut recorders: RecorderRings,
    max_backlog: usize,
    epoll: &Epoll,
    posted: &mpsc::Receiver<M>,
    deliveries: &crossbeam_channel::Sender<Delivery<M>>,
) -> Option<()> {
    run_before_other_threads();
    recorders.bulletin.tie_life_to_this_thread();
    let backlog = Arc::new(Backlog::default());
    let mut complete_until = 0;
    let mut events = vec![EpollEvent::empty(); rings.len() + 1];
    let mut timeout = ROUND_MILLISECONDS;
    loop {
        recorders.bulletin.beat();
        let _ = epoll.wait(&mut events, timeout);
        let woken = clock::now();
        // A batch can't be split, so one that is too large for the backlog waits until there is none. If the reader has
        // gone, so have its parcels.
        let pending = || rings.iter().map(|ring| ring.pending() as usize).sum::<usize>();
        while backlog.all.load(Ordering::Relaxed) > max_backlog.saturating_sub(pending())
            || backlog.recorded.load(Ordering::Relaxed) > max_backlog / RECORDED_SHARE
        {
            if clock::now() < woken + MAX_HOLD_UP {
                recorders.bulletin.beat();
            }
            thread::sleep(Duration::from_millis(2));
        }
        let messages: Vec<M> = posted.try_iter().collect();

        let started = clock::now();
        let mut batch =
            Batch::with_capacity(rings.iter().map(|ring| ring.pending() + ring.pending().min(4096)).sum());
        for ring in &mut rings {
            ring.drain(|record| batch.push(record));
        }
        let chunks = recorders.drain(complete_until, max_backlog as u64, |record| batch.push(record));
        complete_until = started;
        batch.chunks = chunks;
        batch.complete_until = started;
        backlog.all.fetch_add(batch.weight(), Ordering::Relaxed);
        backlog.recorded.fetch_add(batch.weight_of_chunks(), Ordering::Relaxed);
        deliveries.send(Delivery::Records(Parcel { batch, backlog: backlog.clone() })).ok()?;
        messages.into_iter().try_for_each(|message| deliveries.send(Delivery::Message(message))).ok()?;
        // The programs wake us when a ring passes a mark, which one that is already past it will not do.
        let is_urgent = |ring: &Ring| ring.has_unfinished() || ring.pending() > ring.size() / 32;
        timeout = if rings.iter().any(is_urgent) { 1 } else { ROUND_MILLISECONDS };
    }
}
