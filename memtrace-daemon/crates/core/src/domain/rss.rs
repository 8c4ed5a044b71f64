//! The kernel's own count of a process's resident pages.

use memtrace_common::PAGE_SIZE;

use crate::ledger::Timeline;

const TIMELINE_POINTS: usize = 512;

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rss {
    pub private: u64,
    pub shared: u64,
    pub file: u64,
    /// Only `/proc` tells.
    pub swapped: Option<u64>,
}

impl Rss {
    /// From [`Paging::resident`](memtrace_common::record::Paging::resident).
    pub fn from_pages(pages: [u32; 3]) -> Option<Self> {
        let [private, shared, file] = pages.map(|pages| u64::from(pages) * PAGE_SIZE as u64);
        (pages != [0; 3]).then_some(Self { private, shared, file, swapped: None })
    }

    pub fn total(&self) -> u64 {
        self.private + self.shared + self.file
    }
}

#[derive(Clone, Default)]
pub struct RssHistory {
    pub last: Option<Rss>,
    pub timeline: Timeline,
}

impl RssHistory {
    pub fn record(&mut self, time: u64, rss: Rss) {
        if self.last.replace(rss).is_none_or(|last| last.total() != rss.total()) {
            self.timeline.record(time, rss.total(), TIMELINE_POINTS);
        }
    }
}
