//! Turning the engine's notices into the events that clients get.

use memtrace_core::{
    effect::{Happening, Notice},
    process::End,
};
use memtrace_proto::{Event, event::Kind};
use memtrace_report::units::bytes;

use super::Session;

fn describe(what: Happening) -> (Kind, String) {
    match what {
        Happening::Started => (Kind::Started, "it has started, or is now followed".into()),
        Happening::Ended(End::Exit(_)) => (Kind::Ended, "it has exited".into()),
        Happening::Ended(End::Exec) => (Kind::Ended, "it has replaced its program".into()),
        Happening::Ended(End::Unfollow) => (Kind::Ended, "it is no longer followed".into()),
        Happening::Grown { from, to } => {
            (Kind::Growth, format!("its resident set has grown from {} to {}", bytes(from), bytes(to)))
        }
        Happening::PassedThreshold(size) => {
            (Kind::RssThreshold, format!("its resident set has passed {}", bytes(size)))
        }
        Happening::OomKilled => (Kind::OomKill, "the kernel has killed it for lack of memory".into()),
        Happening::GpuOutOfMemory(domain, size) => {
            let device = domain.device().unwrap_or("a GPU".into());
            (Kind::CudaOutOfMemory, format!("{device} had no room for {}", bytes(size)))
        }
    }
}

impl Session {
    pub fn event(&self, notice: &Notice) -> Event {
        let (kind, detail) = describe(notice.what);
        let end = if let Happening::Ended(end) = notice.what { Some((end, notice.time)) } else { None };
        Event {
            kind: kind.into(),
            time_unix_ns: self.started_unix + self.since_start(notice.time),
            process: Some(self.identity(&notice.identity, end)),
            detail,
            rss_bytes: notice.rss,
            saved_snapshot: String::new(),
        }
    }
}
