//! Estimating what the probes cost a tree, and deciding what to do if that is more than `--max-overhead`.

use std::{sync::LazyLock, time::Duration};

use memtrace_common::maps::Spent;
use memtrace_core::{HeapMode, SECOND, TreeId};
use memtrace_ctl::shared::fast::FAST_ADVICE;
use memtrace_proto::OVERHEAD_WARNING_PERCENT;
use memtrace_report::units::percentage;
use tracing::warn;

use super::Membership;
use crate::{
    arch,
    linux::{clock, process, worker::Stopped},
};

/// The time over which each estimate is made: two of the follower's ticks, which may come a little early.
const WINDOW: u64 = 2 * SECOND - SECOND / 4;

/// The nanoseconds that a trap is taken to cost until one has been timed.
const TYPICAL_TRAP: u64 = 850;

static TRAPS_PER_STEP: LazyLock<u64> = LazyLock::new(arch::traps_per_step);

pub struct Budget {
    /// When the present window began.
    since: u64,
    /// What the probes had cost by then.
    spent: Spent,
    /// What its processes and their reaped children had run by then, if the cost was high enough to look.
    cpu_time: Option<Duration>,
    /// The latest estimate of the slowdown.
    pub percent: Option<f64>,
    has_warned: bool,
}

/// By how many percent `cost` has slowed work that took `busy` with it; at most 1000.
fn slowdown(cost: u64, busy: u64) -> f64 {
    100.0 * cost as f64 / busy.saturating_sub(cost).max(cost / 10).max(1) as f64
}

impl Budget {
    pub fn new() -> Self {
        Self {
            since: clock::now(),
            spent: Spent::default(),
            cpu_time: None,
            percent: None,
            has_warned: false,
        }
    }

    /// Starts a new window, since the figures so far are those of another mode.
    pub fn restart(&mut self, spent: Spent) {
        *self = Self { spent, has_warned: self.has_warned, ..Self::new() };
    }

    /// If a window has passed, makes a new estimate and returns it.
    pub fn estimate(&mut self, members: &Membership, tree: TreeId) -> Result<Option<f64>, Stopped> {
        let now = clock::now();
        let elapsed = now - self.since;
        let Some(spent) = members.maps.spent(tree.0).filter(|_| elapsed >= WINDOW) else { return Ok(None) };
        let before = std::mem::replace(&mut self.spent, spent);
        self.since = now;
        let trap = Some(members.maps.trap_time()).filter(|&time| time != 0).unwrap_or(TYPICAL_TRAP);
        let traps = spent.traps - before.traps + (spent.steps - before.steps) * *TRAPS_PER_STEP;
        let cost = traps * trap + spent.running - before.running;

        // A tree that keeps several CPUs busy spreads the cost over them. That only matters if the cost is high.
        let running = (cost > elapsed / 200).then(|| members.members(tree)).transpose()?;
        let cpu_time = running.map(|all| all.iter().filter_map(|member| process::cpu_time(member.pid)).sum());
        let ran = match (std::mem::replace(&mut self.cpu_time, cpu_time), cpu_time) {
            (None, Some(_)) => return Ok(None),
            (earlier, now) => now.unwrap_or_default().saturating_sub(earlier.unwrap_or_default()),
        };
        self.percent = Some(slowdown(cost, elapsed.max(ran.as_nanos() as u64)));
        Ok(self.percent)
    }

    /// Warns if a new estimate calls for it. Returns the mode to step down to, if the tree is over its `limit`.
    pub fn judge(
        &mut self,
        percent: f64,
        limit: Option<f64>,
        heap: HeapMode,
        root_pid: Option<u32>,
        could_be_fast: bool,
    ) -> Option<HeapMode> {
        let name = root_pid.map_or("the chosen processes".into(), |pid| format!("the tree of pid {pid}"));
        let shown = percentage(percent);
        if limit.is_some_and(|limit| percent > limit) && heap.is_on() {
            let cheaper = if heap == HeapMode::Exact { HeapMode::Sampled } else { HeapMode::Off };
            warn!("tracing slows {name} by {shown}, over --max-overhead; its heap is now {}", cheaper.name());
            return Some(cheaper);
        }
        if percent > limit.unwrap_or(OVERHEAD_WARNING_PERCENT)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let remedy = match heap {
                HeapMode::Off => "Its heap is off already, so only unfollowing it would help",
                HeapMode::Sampled => {
                    "--heap off costs almost nothing, and --max-overhead steps down by itself"
                }
                HeapMode::Exact => {
                    "--heap sampled costs less, --heap off almost nothing, and --max-overhead steps down by itself"
                }
            };
            let fast = if could_be_fast && heap.is_on() { FAST_ADVICE } else { "" };
            warn!("tracing slows {name} by {shown}. {fast}{remedy}");
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slowdown_is_over_the_time_that_the_work_itself_took() {
        assert_eq!(
            [(0, 1000), (200, 1000), (500, 1000), (1100, 1000)].map(|(cost, busy)| slowdown(cost, busy)),
            [0.0, 25.0, 100.0, 1000.0]
        );
    }
}
