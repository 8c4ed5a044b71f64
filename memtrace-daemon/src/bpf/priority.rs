//! Running before the machine's ordinary threads.

use libc::{SCHED_FIFO, SCHED_RR, sched_param};

/// Says whether it has worked. Cgroups can forbid real-time threads.
fn set_policy(policy: i32) -> bool {
    let parameter = sched_param { sched_priority: i32::from(policy == SCHED_FIFO) };
    // SAFETY: the parameter is valid, and 0 means this thread.
    unsafe { libc::sched_setscheduler(0, policy, &parameter) == 0 }
}

/// A busy program can fill a ring within one time slice. Our work is in proportion to its, so it can't starve.
pub fn run_before_other_threads() {
    if !set_policy(SCHED_FIFO) {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
    }
}

/// Until this is dropped, neither an ordinary thread nor one of ours preempts this one.
///
/// While a task reads or writes a map, the kernel skips the programs of perf events on its CPU, even if it is preempted.
pub struct Unpreempted {
    /// The policy to go back to.
    usual: Option<i32>,
}

impl Unpreempted {
    pub fn begin() -> Self {
        // SAFETY: it has no conditions.
        let usual = unsafe { libc::sched_getscheduler(0) };
        Self { usual: (![SCHED_FIFO, SCHED_RR].contains(&usual) && set_policy(SCHED_FIFO)).then_some(usual) }
    }
}

impl Drop for Unpreempted {
    fn drop(&mut self) {
        self.usual.map(set_policy);
    }
}
