//! The kernel's own count of a process's resident pages.

use memtrace_common::PAGE_SIZE;

use crate::ledger::Timeline;

const TIMELINE_POINTS: usize = 512;

/// A resident set, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rss {
    /// Anonymous pages.
    pub private: u64,
    /// Shared memory.
    pub shared: u64,
    /// Pages of files.
    pub file: u64,
    /// Pages in swap, which only `/proc` tells.
    pub swapped: Option<u64>,
}

impl Rss {
    /// From [`Paging::resident`](memtrace_common::record::Paging::resident).
    pub(crate) fn from_pages(pages: [u32; 3]) -> Option<Self> {
        let [private, shared, file] = pages.map(|pages| u64::from(pages) * PAGE_SIZE as u64);
        (pages != [0; 3]).then_some(Self { private, shared, file, swapped: None })
    }

    /// All that is resident, which leaves out what is swapped.
    pub fn total(&self) -> u64 {
        self.private + self.shared + self.file
    }
}

/// A process's resident set, now and over time.
#[derive(Clone, Default)]
pub struct RssHistory {
    /// As it was last reported.
    pub last: Option<Rss>,
    /// Its total over time.
    pub timeline: Timeline,
}

impl RssHistory {
    pub(crate) fn record(&mut self, time: u64, rss: Rss) {
        if self.last.replace(rss).is_none_or(|last| last.total() != rss.total()) {
            self.timeline.record(time, rss.total(), TIMELINE_POINTS);
        }
    }
}
