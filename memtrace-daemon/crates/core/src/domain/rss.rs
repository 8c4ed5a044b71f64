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
    /// The kernel's high-water mark, or 0. It can lag behind the total.
    pub peak: u64,
}

impl Rss {
    /// From [`Paging::resident`](memtrace_common::record::Paging::resident).
    pub(crate) fn from_pages(pages: [u32; 3]) -> Option<Self> {
        let [private, shared, file] = pages.map(|pages| u64::from(pages) * PAGE_SIZE as u64);
        (pages != [0; 3]).then_some(Self { private, shared, file, swapped: None, peak: 0 })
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
    /// The highest that its total has been, even between two reports or before the first.
    pub peak: Option<u64>,
    /// The private bytes that it got from its parent, if it was seen to be forked.
    pub private_at_fork: u64,
    /// The most pages that the process had before this image began, if that is known.
    earlier_peak_pages: Option<u64>,
}

impl RssHistory {
    /// That of a child which is forked at `time`, with `resident` pages.
    pub(crate) fn forked(&self, time: u64, resident: [u32; 3]) -> Self {
        let mut child = Self { earlier_peak_pages: Some(0), ..Self::default() };
        // A fork copies the page tables of private memory. The child faults in the rest again.
        let of_parent = || self.last.map(|it| Rss { private: it.private, ..Rss::default() });
        if let Some(rss) = Rss::from_pages(resident).or_else(of_parent) {
            child.private_at_fork = rss.private;
            child.record(time, rss);
        }
        child
    }

    /// That of a program whose process has had at most `peak_pages` so far.
    pub(crate) fn after_exec(peak_pages: u64) -> Self {
        Self { earlier_peak_pages: Some(peak_pages), ..Self::default() }
    }

    /// Takes the process's high-water mark at the image's end. It is this image's only if it has risen meanwhile.
    pub(crate) fn end(&mut self, peak_pages: u64) {
        if self.earlier_peak_pages.is_some_and(|earlier| peak_pages > earlier) {
            self.peak = self.peak.max(Some(peak_pages.saturating_mul(PAGE_SIZE as u64)));
        }
    }

    pub(crate) fn record(&mut self, time: u64, rss: Rss) {
        self.peak = self.peak.max(Some(rss.peak.max(rss.total())));
        if self.last.replace(rss).is_none_or(|last| last.total() != rss.total()) {
            self.timeline.record(time, rss.total(), TIMELINE_POINTS);
        }
    }
}
