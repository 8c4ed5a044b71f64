//! Counting the events that the kernel has kept from the programs. It doesn't say whose they were.

use std::os::fd::OwnedFd;

use memtrace_common::{maps::Tracepoint, paging::WINDOW_PAGES};
use memtrace_core::SECOND;

use super::{Maps, command};
use crate::linux::clock;

/// What has been counted for one tracepoint, since the start.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    /// If it has a first program: how often that was skipped.
    first_skipped: Option<u64>,
    last_skipped: u64,
    /// The events that the last program has seen, and the first has not.
    seen_by_spare: u64,
}

/// Works out from each new tally how many events no program has seen.
#[derive(Default)]
struct Count {
    before: Tally,
    /// The figures are not read at one moment, so what is left over of each waits one round for its match.
    left_of_first: i64,
    left_of_last: i64,
}

impl Count {
    fn missed(&mut self, now: Tally) -> u64 {
        let before = std::mem::replace(&mut self.before, now);
        let more = |now: u64, before: u64| now.wrapping_sub(before) as i64;
        let by_last = more(now.last_skipped, before.last_skipped);
        let Some((first, earlier)) = now.first_skipped.zip(before.first_skipped) else {
            return by_last as u64;
        };
        let by_first = more(first, earlier) - more(now.seen_by_spare, before.seen_by_spare);
        let missed = (self.left_of_first + by_first).min(self.left_of_last + by_last).max(0);
        self.left_of_first = (self.left_of_first + by_first - missed).clamp(by_first.min(0), by_first.max(0));
        self.left_of_last = (self.left_of_last + by_last - missed).min(by_last);
        missed as u64
    }
}

/// The programs of one tracepoint.
pub(super) struct Programs {
    pub tracepoint: Tracepoint,
    pub first: Option<OwnedFd>,
    /// There are several if each has some of the events.
    pub last: Vec<OwnedFd>,
}

impl Programs {
    fn tally(&self, maps: &Maps, before: Tally) -> Option<Tally> {
        let first_skipped = self.first.as_ref().map(command::skipped_runs).transpose().ok()?;
        let last_skipped =
            self.last.iter().map(|program| command::skipped_runs(program).ok()).sum::<Option<_>>()?;
        // Reading a map is what makes the kernel skip the first, so it is only done if there is something to explain.
        let is_explained = first_skipped.is_none_or(|skipped| skipped == before.seen_by_spare);
        let seen_by_spare =
            if is_explained { before.seen_by_spare } else { maps.seen_by_spare(self.tracepoint) };
        Some(Tally { first_skipped, last_skipped, seen_by_spare })
    }
}

/// Missed pages, of which most are the kernel's own and only one in each window would have been traced. So fewer than a
/// window's worth in a second are within the error of sampling, and are no loss.
#[derive(Default)]
struct MissedPages {
    since: u64,
    count: u64,
}

impl MissedPages {
    /// Returns how many are to be counted as lost.
    fn add(&mut self, time: u64, more: u64) -> u64 {
        if time >= self.since + SECOND {
            *self = Self { since: time, count: 0 };
        }
        self.count += more;
        if self.count >= WINDOW_PAGES { std::mem::take(&mut self.count) } else { 0 }
    }
}

pub struct Skips {
    counts: Vec<(Programs, Count)>,
    pages: MissedPages,
}

impl Skips {
    pub(super) fn new(programs: Vec<Programs>, maps: &Maps) -> Self {
        let start = |programs: Programs| {
            let before = programs.tally(maps, Tally::default()).unwrap_or_default();
            (programs, Count { before, ..Count::default() })
        };
        Self { counts: programs.into_iter().map(start).collect(), pages: MissedPages::default() }
    }

    /// How many events on this machine have been missed since the last call.
    pub fn count_new(&mut self, maps: &Maps) -> u64 {
        let missed = |(programs, count): &mut (Programs, Count)| {
            let tally = programs.tally(maps, count.before)?;
            let missed = Some(count.missed(tally)).filter(|&missed| missed > 0)?;
            tracing::debug!(
                "the kernel has skipped {missed} more events of {:?}: {tally:?}",
                programs.tracepoint
            );
            Some(if programs.tracepoint == Tracepoint::NewPage {
                self.pages.add(clock::now(), missed)
            } else {
                missed
            })
        };
        self.counts.iter_mut().filter_map(missed).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each round has the skips of the first and of the last so far, and the events that only the spare has seen.
    fn missed(rounds: &[(u64, u64, u64)]) -> Vec<u64> {
        let mut count =
            Count { before: Tally { first_skipped: Some(0), ..Tally::default() }, ..Count::default() };
        let tally = |&(first, last_skipped, seen_by_spare)| Tally {
            first_skipped: Some(first),
            last_skipped,
            seen_by_spare,
        };
        rounds.iter().map(tally).map(|tally| count.missed(tally)).collect()
    }

    #[test]
    fn a_few_missed_pages_are_no_loss() {
        let mut pages = MissedPages::default();
        assert_eq!(
            [(1, 20), (2, 20), (2, 20), (2, 1)].map(|(time, more)| pages.add(time * SECOND, more)),
            [0, 0, 40, 0]
        );
    }

    #[test]
    fn an_event_is_only_missed_if_no_program_has_seen_it() {
        assert_eq!(Count::default().missed(Tally { last_skipped: 3, ..Tally::default() }), 3);
        assert_eq!(missed(&[(5, 9, 5), (5, 9, 5), (10, 12, 8)]), [0, 0, 2]);
        // The spare had yet to run.
        assert_eq!(missed(&[(1, 0, 0), (1, 4, 1)]), [0, 0]);
        // Both were skipped between the reads.
        assert_eq!(missed(&[(0, 1, 0), (1, 1, 0), (1, 1, 0)]), [0, 1, 0]);
    }
}
