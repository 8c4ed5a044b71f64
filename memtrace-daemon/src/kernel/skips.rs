//! Counting the events that the kernel has kept from the programs. It doesn't say whose they were.

use std::os::fd::OwnedFd;

use memtrace_common::maps::Tracepoint;

use super::{Maps, command};

/// What is counted for one tracepoint.
#[derive(Clone, Copy, Default)]
struct Tally {
    /// If it has a first program: how often that was skipped.
    first_skipped: Option<u64>,
    last_skipped: u64,
    /// The events that the last program has seen, and the first has not.
    seen_by_spare: u64,
}

impl Tally {
    /// An event is missed if every program is skipped for it.
    fn missed_since(self, before: Self) -> u64 {
        let by_last = self.last_skipped.saturating_sub(before.last_skipped);
        let Some((now, earlier)) = self.first_skipped.zip(before.first_skipped) else { return by_last };
        let made_up_for = self.seen_by_spare.saturating_sub(before.seen_by_spare);
        now.saturating_sub(earlier).saturating_sub(made_up_for).min(by_last)
    }
}

/// The programs of one tracepoint.
pub(super) struct Programs {
    pub tracepoint: Tracepoint,
    pub first: Option<OwnedFd>,
    pub last: OwnedFd,
}

impl Programs {
    fn tally(&self, maps: &Maps) -> Option<Tally> {
        Some(Tally {
            first_skipped: self.first.as_ref().map(command::skipped_runs).transpose().ok()?,
            last_skipped: command::skipped_runs(&self.last).ok()?,
            seen_by_spare: self.first.as_ref().map_or(0, |_| maps.seen_by_spare(self.tracepoint)),
        })
    }
}

pub struct Skips(Vec<(Programs, Tally)>);

impl Skips {
    pub(super) fn new(programs: Vec<Programs>, maps: &Maps) -> Self {
        let tallies: Vec<_> = programs.iter().map(|it| it.tally(maps).unwrap_or_default()).collect();
        Self(programs.into_iter().zip(tallies).collect())
    }

    /// How many events on this machine have been missed since the last call.
    pub fn count_new(&mut self, maps: &Maps) -> u64 {
        let missed = |(programs, before): &mut (Programs, Tally)| {
            let now = programs.tally(maps)?;
            Some(now.missed_since(std::mem::replace(before, now)))
        };
        self.0.iter_mut().filter_map(missed).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_only_missed_if_no_program_has_seen_it() {
        let missed = |first_skipped: Option<u64>, last_skipped, seen_by_spare| {
            let before = Tally { first_skipped: first_skipped.map(|_| 0), ..Tally::default() };
            Tally { first_skipped, last_skipped, seen_by_spare }.missed_since(before)
        };
        assert_eq!(missed(None, 3, 0), 3);
        // Each was skipped, for other events.
        assert_eq!(missed(Some(5), 9, 5), 0);
        assert_eq!(missed(Some(5), 9, 3), 2);
        // The spare has yet to run.
        assert_eq!(missed(Some(1), 0, 0), 0);
    }
}
