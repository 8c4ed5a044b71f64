//! Telling the daemon at once of each task that begins or ends, on kernels that can swap perf contexts between
//! tasks. The daemon then gives each task a perf event of its own, which prevents the swap.

use aya_ebpf::{Global, bindings::BPF_RB_FORCE_WAKEUP, macros::map, maps::RingBuf};
use memtrace_common::{
    maps::{Loss, Process},
    record::Task,
};

use crate::{maps::count_loss, ring::header};

#[map]
static TASKS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

/// Not 0 on such a kernel.
#[unsafe(no_mangle)]
static SENDS_TASKS: Global<u64> = Global::new(0);

/// The three ids are those of the task's process, the task itself, and its [`origin`](Task::origin).
#[inline(always)]
pub fn send(kind: u16, process: &Process, [pid, tid, origin]: [u32; 3]) {
    if SENDS_TASKS.load() != 0 {
        let task = Task { header: header(kind, 0, process.books, tid), tree: process.tree, pid, origin };
        if TASKS.output::<Task>(&task, BPF_RB_FORCE_WAKEUP.into()).is_err() {
            count_loss(process.books, Loss::RingFull);
        }
    }
}
