//! Turning the engine's notices into events, and its captures into snapshots that can be saved.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering},
};

use memtrace_proto::{Event, Snapshot, event::Kind};
use memtrace_report::event::describe;
use tokio::sync::broadcast;

use crate::{
    engine::{Capture, Closing, Listener, Notice},
    probe,
    snapshot::Session,
    stack::Symbols,
    worker::Worker,
};

/// The events at which a snapshot is kept.
pub const INCIDENTS: [Kind; 3] = [Kind::OomKill, Kind::CudaOutOfMemory, Kind::RssThreshold];

#[derive(Clone)]
pub struct News {
    pub event: Event,
    /// The user, if any, who may see it without being root.
    pub owner: Option<u32>,
}

/// Keeps a snapshot that was taken because of some events, and returns its name. It may take its time.
pub type Keeper = Arc<dyn Fn(&[Event], Snapshot) -> Option<String> + Send + Sync>;

#[derive(Clone)]
pub struct Newsroom {
    pub session: Arc<Session>,
    pub symbols: Worker<Symbols>,
    pub subscribers: broadcast::Sender<News>,
    pub keeper: Option<Keeper>,
    /// How many captures wait to be kept.
    pub waiting: Arc<AtomicUsize>,
    /// How many there have been of each of [`INCIDENTS`].
    pub incidents: Arc<[AtomicU64; 3]>,
}

impl Newsroom {
    pub fn is_busy(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) != 0
    }

    fn news(&self, notice: Notice) -> News {
        let event = Event {
            kind: notice.kind.into(),
            time_unix_ns: self.session.started_unix + notice.time.saturating_sub(self.session.started),
            process: Some(self.session.identity(&notice.identity, notice.end)),
            detail: notice.detail,
            rss_bytes: notice.rss,
            saved_snapshot: String::new(),
        };
        News { event, owner: notice.identity.owner }
    }
}

impl Listener for Newsroom {
    fn is_listening(&self) -> bool {
        self.subscribers.receiver_count() > 0
    }

    fn tell(&self, notice: Notice) {
        let _ = self.subscribers.send(self.news(notice));
    }

    fn is_ready(&self) -> bool {
        !self.is_busy()
    }

    fn wants_books(&self) -> bool {
        self.keeper.is_some()
    }

    fn tell_incidents(&self, notices: Vec<Notice>, capture: Option<Capture>) {
        let this = self.clone();
        let all = Vec::from_iter(notices.into_iter().map(|notice| self.news(notice)));
        for (&kind, total) in INCIDENTS.iter().zip(&*self.incidents) {
            let count = all.iter().filter(|news| news.event.kind() == kind).count();
            total.fetch_add(count as u64, Ordering::Relaxed);
        }
        self.waiting.fetch_add(1, Ordering::Relaxed);
        self.symbols.post(Box::new(move |symbols| {
            let events: Vec<_> = all.iter().map(|news| news.event.clone()).collect();
            events.iter().for_each(|event| tracing::warn!("{}", describe(event)));
            let keep =
                |(keep, capture): (&Keeper, _)| keep(&events, this.session.snapshot(capture, Some(symbols)));
            let name = this.keeper.as_ref().zip(capture).and_then(keep).unwrap_or_default();
            for mut news in all {
                news.event.saved_snapshot = name.clone();
                let _ = this.subscribers.send(news);
            }
            this.waiting.fetch_sub(1, Ordering::Relaxed);
        }));
    }

    fn close(&self, closing: Closing) {
        self.symbols.post(Box::new(move |symbols| match closing {
            Closing::File { file, offsets, with_heap, generation } => {
                probe::inspect_now(&file, with_heap);
                symbols.keep_names(&file, &offsets);
                file.close(generation);
            }
            Closing::PerfMap(image) => {
                image.perf_map.iter().for_each(|map| map.close(image.anonymous_frames()))
            }
        }));
    }
}
