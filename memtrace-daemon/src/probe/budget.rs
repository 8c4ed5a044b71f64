//! Estimating what the probes cost each tree, and keeping that within `--max-overhead`.

use std::{sync::LazyLock, time::Duration};

use memtrace_common::maps::Spent;
use memtrace_proto as proto;
use memtrace_report::units::percentage;
use tracing::warn;

use super::Follower;
use crate::{
    clock::{self, SECOND},
    process::{HeapMode, gap::Gap, running},
    worker::Stopped,
};

/// The time over which each estimate is made.
const WINDOW: u64 = 2 * SECOND - SECOND / 4;

/// The nanoseconds that a trap is taken to cost until one has been timed.
const TYPICAL_TRAP: u64 = 850;

/// How many traps a single step is worth. The debug exception that ends it leaves a virtual machine.
static STEP: LazyLock<u64> = LazyLock::new(|| if super::x86_64::is_virtual() { 13 } else { 2 });

pub struct Budget {
    since: u64,
    spent: Spent,
    /// What its processes and their reaped children had run by then, if the cost was high enough to look.
    cpu_time: Option<Duration>,
    percent: Option<f64>,
    warned: bool,
}

impl Budget {
    /// Starts a new window, since the figures so far are those of another mode.
    pub fn restart(&mut self, spent: Spent) {
        *self = Self { spent, warned: self.warned, ..Self::new() };
    }

    pub fn new() -> Self {
        Self { since: clock::now(), spent: Spent::default(), cpu_time: None, percent: None, warned: false }
    }
}

/// By how many percent `cost` has slowed work that took `busy` with it; at most 1000.
fn slowdown(cost: u64, busy: u64) -> f64 {
    100.0 * cost as f64 / busy.saturating_sub(cost).max(cost / 10).max(1) as f64
}

impl Follower {
    pub(super) fn review_budget(&mut self, index: usize) -> Result<(), Stopped> {
        let id = self.trees[index].id;
        let now = clock::now();
        let elapsed = now - self.trees[index].budget.since;
        let Some(spent) = self.maps.spent(id.0).filter(|_| elapsed >= WINDOW) else { return Ok(()) };
        let before = std::mem::replace(&mut self.trees[index].budget.spent, spent);
        let trap = Some(self.maps.trap_time()).filter(|&time| time != 0).unwrap_or(TYPICAL_TRAP);
        let cost = (spent.traps - before.traps + (spent.steps - before.steps) * *STEP) * trap + spent.running
            - before.running;

        // A tree that keeps several CPUs busy spreads the cost over them.
        let members = (cost > elapsed / 200).then(|| self.members(id)).transpose()?;
        let time = members.map(|members| members.into_iter().filter_map(running::cpu_time).sum());
        let tree = &mut self.trees[index];
        let earlier = std::mem::replace(&mut tree.budget.cpu_time, time);
        tree.budget.since = now;
        if earlier.is_none() && time.is_some() {
            return Ok(());
        }
        let ran = tree.budget.cpu_time.unwrap_or_default().saturating_sub(earlier.unwrap_or_default());
        let percent = slowdown(cost, elapsed.max(ran.as_nanos() as u64));
        tree.budget.percent = Some(percent);

        let name =
            tree.root_pid().map_or("the chosen processes".into(), |pid| format!("the tree of pid {pid}"));
        let shown = percentage(percent);
        let cheaper = if tree.heap == HeapMode::Exact { HeapMode::Sampled } else { HeapMode::Off };
        match self.settings.max_overhead {
            Some(budget) if percent > budget && tree.heap.is_on() => {
                warn!(
                    "tracing slows {name} by {shown}, over --max-overhead; its heap is now {}",
                    cheaper.name()
                );
                self.set_heap(index, cheaper, Some(Gap::OverBudget(cheaper)))?;
            }
            budget if percent > budget.unwrap_or(proto::OVERHEAD_WARNING_PERCENT) && !tree.budget.warned => {
                tree.budget.warned = true;
                let remedy = match tree.heap {
                    HeapMode::Off => "Its heap is off already, so only unfollowing it would help",
                    HeapMode::Sampled => {
                        "--heap off costs almost nothing, and --max-overhead steps down by itself"
                    }
                    _ => {
                        "--heap sampled costs less, --heap off almost nothing, and --max-overhead steps down by itself"
                    }
                };
                warn!("tracing slows {name} by {shown}. {remedy}");
            }
            _ => {}
        }
        Ok(())
    }

    /// The trees that `viewer` has asked for; for root, all.
    pub fn describe_trees(&self, viewer: Option<u32>) -> Result<Vec<proto::Tree>, Stopped> {
        let visible = self.trees.iter().filter(|tree| viewer.is_none() || viewer == tree.requester);
        let describe = |tree: &super::tree::Tree| {
            Ok(proto::Tree {
                pid: tree.root_pid().unwrap_or(0),
                heap_mode: tree.heap.name().into(),
                overhead_percent: tree.budget.percent,
                processes: self.members(tree.id)?.len() as u32,
                remaining_ns: tree.deadline.map(|(time, _)| time.saturating_sub(clock::now())),
            })
        };
        visible.map(describe).collect()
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
