//! Telling work that has stalled from work that is only long.
//!
//! Naming the frames of a large library can take a minute of CPU time, so a plain deadline won't do. What counts is the
//! time that the thread has slept.

use std::time::Duration;

use procfs::process::Process;

/// How often a busy thread is looked at. Time is counted in looks, so a pause of the whole daemon counts for nothing.
pub const INTERVAL: Duration = Duration::from_millis(100);

/// How long a thread may sleep without waking once.
pub const LONGEST_SLEEP: Duration = Duration::from_secs(2);

/// How long it may sleep in all. A file system can also answer one byte at a time.
const MAX_SLEEP: Duration = Duration::from_secs(10);

/// How often one of our threads has gone to sleep so far, if it is asleep now.
pub fn sleeps_of(tid: i32) -> Option<u64> {
    // With no descriptor to be had, all threads count as asleep, or none could be given up.
    let Ok(status) = Process::myself().and_then(|daemon| daemon.task_from_tid(tid)?.status()) else {
        return Some(0);
    };
    status.voluntary_ctxt_switches.filter(|_| !status.state.starts_with('R'))
}

/// What has been seen of the thread that runs one task.
#[derive(Default)]
pub struct Progress {
    /// The result of the last look.
    sleeps: Option<u64>,
    this_sleep: Duration,
    all_sleep: Duration,
}

impl Progress {
    /// Takes the next result of [`sleeps_of`].
    pub fn observe(&mut self, sleeps: Option<u64>) {
        let has_woken = std::mem::replace(&mut self.sleeps, sleeps) != sleeps;
        self.this_sleep =
            if sleeps.is_none() || has_woken { Duration::ZERO } else { self.this_sleep + INTERVAL };
        if sleeps.is_some() {
            self.all_sleep += INTERVAL;
        }
    }

    pub fn is_asleep(&self) -> bool {
        self.sleeps.is_some()
    }

    pub fn has_stalled(&self) -> bool {
        self.this_sleep >= LONGEST_SLEEP || self.all_sleep >= MAX_SLEEP
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many looks it has stalled.
    fn looks(sleeps: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let mut progress = Progress::default();
        (1..10_000).find(|&look| {
            progress.observe(sleeps(look));
            progress.has_stalled()
        })
    }

    #[test]
    fn one_long_sleep_is_a_stall_sooner_than_many_short_ones_and_running_never_is() {
        assert_eq!([looks(|_| Some(5)), looks(Some), looks(|_| None)], [Some(21), Some(100), None]);
    }
}
