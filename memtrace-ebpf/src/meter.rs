//! Measuring what the probes cost each tree. Reading the clock costs too, so only some runs are timed.

use aya_ebpf::{bindings::BPF_F_NO_PREALLOC, macros::map, maps::HashMap};
use memtrace_common::maps::{Process, Spent, counter};

use crate::{
    kernel::now,
    maps::{add_to, shared_counter},
};

/// By tree. The daemon adds and removes the entries.
#[map]
static SPENT: HashMap<u64, Spent> = HashMap::with_max_entries(4096, BPF_F_NO_PREALLOC);

/// One run in this many is timed. It is a prime, so that it is not in step with a loop in the traced program.
const PERIOD: u64 = 61;

/// In nanoseconds. A run that takes longer was preempted, and is counted as this long.
const LONGEST_RUN: u64 = 200_000;

/// What a thread has not yet added to its tree's figures.
#[repr(C)]
pub struct Meter {
    traps: u64,
    /// The traps at which the kernel has single-stepped an instruction.
    steps: u64,
    /// When the present run began, or 0 if it is not timed.
    began: u64,
    /// When the last run ended, or 0 if it was not timed.
    ended: u64,
}

impl Meter {
    #[inline(always)]
    pub fn start(&mut self, stepped: bool) {
        self.traps += 1;
        self.steps += u64::from(stepped);
        self.ended = 0;
        self.began = if self.traps >= PERIOD { now() } else { 0 };
    }

    /// Like `start`, and also measures the cost of a trap. Between the end of the entry's program and now there has
    /// been exactly one trap, and an allocator's call, which usually takes next to no time.
    #[inline(always)]
    pub fn start_at_return(&mut self) {
        if self.ended != 0
            && let Some(usual) = shared_counter(counter::TRAP_TIME)
        {
            // Taking a small step towards each measurement converges on the median, which slow calls don't skew.
            let taken = now() - self.ended;
            let step = *usual / 16 + 1;
            *usual = match *usual {
                0 => taken.min(2000),
                usual if taken > usual => usual + step,
                usual => usual - step,
            };
        }
        self.start(false);
    }

    #[inline(always)]
    pub fn stop(&mut self, process: &Process) {
        if self.began != 0 {
            let ended = now();
            charge(process, self.traps, self.steps, (ended - self.began).min(LONGEST_RUN) * PERIOD);
            self.traps = 0;
            self.ended = if self.steps == 0 { now() } else { 0 };
            self.steps = 0;
        }
    }
}

/// Adds the time of a tracepoint's program, which takes no trap.
#[inline(always)]
pub fn charge_since(process: &Process, began: u64) {
    charge(process, 0, 0, (now() - began).min(LONGEST_RUN));
}

#[inline(never)]
fn charge(process: &Process, traps: u64, steps: u64, running: u64) {
    // SAFETY: a map's value stays allocated while a program that looked it up runs.
    if let Some(spent) = SPENT.get_ptr_mut(process.tree).map(|spent| unsafe { &mut *spent }) {
        add_to(&mut spent.traps, traps);
        add_to(&mut spent.steps, steps);
        add_to(&mut spent.running, running);
    }
}
