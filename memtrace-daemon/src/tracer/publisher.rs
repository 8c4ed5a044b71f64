//! Passing the engine's effects on to the other threads, and its notices to subscribers and to the state folder.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
};

use memtrace_core::{
    effect::{Closing, Notice, Request},
    event::Event as EngineEvent,
    file::Part,
    process::Capture,
};
use memtrace_proto::{Event, Packed, event::Kind};
use memtrace_report::event::describe;
use tokio::sync::broadcast;

use crate::{
    engine::{ClosingFile, EngineHandle, Listener},
    follow::Follower,
    linux::worker::Worker,
    probe,
    snapshot::Session,
    symbols::Names,
};

/// The events at which a snapshot is saved.
const INCIDENTS: [Kind; 3] = [Kind::OomKill, Kind::CudaOutOfMemory, Kind::RssThreshold];

/// How many events a subscriber may fall behind.
const MAX_LAG: usize = 4096;

/// An event, as subscribers get it.
#[derive(Clone)]
pub struct Published {
    pub event: Event,
    /// The user, if any, who may see it without being root.
    pub owner: Option<u32>,
}

/// Saves a snapshot that was taken because of some events, and returns its name. It may take its time.
pub type SnapshotSink = Arc<dyn Fn(&[Event], &Packed) -> Option<String> + Send + Sync>;

pub struct Publisher {
    session: Arc<Session>,
    subscribers: broadcast::Sender<Published>,
    sink: Option<SnapshotSink>,
    /// How many batches of incidents wait to be saved.
    unsaved: AtomicUsize,
    /// How many there have been of each of [`INCIDENTS`].
    counts: [AtomicU64; INCIDENTS.len()],
}

impl Publisher {
    pub fn new(session: Arc<Session>, sink: Option<SnapshotSink>) -> Self {
        Self {
            session,
            subscribers: broadcast::Sender::new(MAX_LAG),
            sink,
            unsaved: 0.into(),
            counts: Default::default(),
        }
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Published> {
        self.subscribers.subscribe()
    }

    pub fn has_unsaved_incidents(&self) -> bool {
        self.unsaved.load(Ordering::Relaxed) != 0
    }

    /// How many incidents of each kind there have been.
    pub fn incident_counts(&self) -> impl Iterator<Item = (Kind, u64)> {
        INCIDENTS.into_iter().zip(self.counts.iter().map(|count| count.load(Ordering::Relaxed)))
    }

    fn publish(&self, event: Event, notice: &Notice) {
        // It only fails if nobody listens.
        let _ = self.subscribers.send(Published { event, owner: notice.identity.owner });
    }

    /// Logs the incidents and saves their snapshot, and only then publishes them, with its name.
    fn save(&self, notices: &[Notice], events: Vec<Event>, capture: Option<Capture>, names: &mut Names) {
        events.iter().for_each(|event| tracing::warn!("{}", describe(event)));
        let save =
            |(sink, capture): (&SnapshotSink, _)| sink(&events, &self.session.snapshot(capture, names));
        let name = self.sink.as_ref().zip(capture).and_then(save).unwrap_or_default();
        names.shrink();
        for (event, notice) in events.into_iter().zip(notices) {
            self.publish(Event { saved_snapshot: name.clone(), ..event }, notice);
        }
    }
}

/// Gives each of the engine's effects to the thread whose work it is.
pub struct Router {
    pub engine: EngineHandle,
    pub follower: Worker<Follower>,
    pub symbols: Worker<Names>,
    pub publisher: Arc<Publisher>,
    /// Whether the follower has yet to take the last tick.
    pub has_tick: Arc<AtomicBool>,
}

impl Listener for Router {
    fn request(&self, request: Request) {
        let tick = matches!(request, Request::Tick).then(|| self.has_tick.clone());
        // If ticks took longer than they are apart, they would pile up in front of all other work.
        if tick.as_ref().is_some_and(|has_tick| has_tick.swap(true, Ordering::Relaxed)) {
            return;
        }
        self.follower.post(Box::new(move |follower| {
            tick.inspect(|has_tick| has_tick.store(false, Ordering::Relaxed));
            follower.handle(request);
            follower.publish();
        }));
    }

    fn notify(&self, notice: Notice) {
        if self.publisher.subscribers.receiver_count() > 0 {
            self.publisher.publish(self.publisher.session.event(&notice), &notice);
        }
    }

    fn incidents(&self, notices: Vec<Notice>, capture: Option<Capture>) {
        let publisher = self.publisher.clone();
        let engine = self.engine.clone();
        let events: Vec<_> = notices.iter().map(|notice| publisher.session.event(notice)).collect();
        for (&kind, total) in INCIDENTS.iter().zip(&publisher.counts) {
            total.fetch_add(
                events.iter().filter(|event| event.kind() == kind).count() as u64,
                Ordering::Relaxed,
            );
        }
        publisher.unsaved.fetch_add(1, Ordering::Relaxed);
        self.symbols.post(Box::new(move |names| {
            publisher.save(&notices, events, capture, names);
            publisher.unsaved.fetch_sub(1, Ordering::Relaxed);
            engine.tell(EngineEvent::IncidentsSaved);
        }));
    }

    fn close(&self, closing: Arc<ClosingFile>) {
        let engine = self.engine.clone();
        self.symbols.post(Box::new(move |names| {
            let Some(open) = closing.open() else { return };
            let Closing { file, offsets, with_heap } = &closing.closing;
            // The gaps of its users depend on whether it holds an allocator.
            for part in Part::traced(*with_heap).filter(|&part| file.allocators(part).is_none()) {
                if let Ok(found) = probe::allocators_in(&open, part) {
                    engine.tell(EngineEvent::Inspected(file.clone(), part, found));
                }
            }
            names.read_and_keep(file, &open, offsets);
        }));
    }
}
