//! What the engine does from time to time, with no record to prompt it.

use super::{
    audit::Audit,
    definitions::Definitions,
    files::Files,
    parking::Parking,
    polling::Polling,
    pressure::{Pressure, Progress},
    processes::Processes,
};
use crate::{
    SECOND,
    effect::{Effect, Effects, Request},
    unwind::Unwinder,
};

const BETWEEN_SWEEPS: u64 = 10 * SECOND;

/// The periodic tasks, and when each is next due.
pub struct Upkeep {
    pub polling: Polling,
    pub pressure: Pressure,
    pub definitions: Definitions,
    pub audit: Audit,
    next_second: u64,
    next_watch: u64,
    next_sweep: u64,
}

impl Upkeep {
    pub fn new(max_memory: u64) -> Self {
        Self {
            polling: Polling::default(),
            pressure: Pressure::new(max_memory),
            definitions: Definitions::default(),
            audit: Audit::default(),
            next_second: 0,
            next_watch: 0,
            next_sweep: 0,
        }
    }

    pub fn run(
        &mut self,
        progress: Progress,
        parking: &Parking,
        processes: &mut Processes,
        files: &mut Files,
        unwinder: &mut Unwinder,
        effects: &mut Effects,
    ) {
        let Progress { now, complete_until, .. } = progress;
        self.polling.read_titles(complete_until, processes, effects);
        files.close_idle(complete_until, &[], unwinder, effects);
        self.pressure.check(progress, parking, processes, unwinder, &mut self.definitions, effects);
        if now < self.next_second {
            return;
        }
        self.next_second = now + SECOND;
        effects.push(Effect::Follower(Request::Tick));
        self.polling.read_resident_sets(processes, effects);
        self.audit.advance(complete_until, processes, effects);
        if now >= self.next_watch {
            let rests = processes.running.values_mut().map(|image| image.watch_heap(complete_until));
            self.next_watch = now.saturating_add(rests.sum());
        }
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + BETWEEN_SWEEPS;
        if self.definitions.need_dropping()
            && self.definitions.resend(now, effects) < progress.delivered_until
        {
            self.definitions.drop_old(parking, processes, &mut unwinder.stacks);
        }
        processes.sweep(complete_until, &unwinder.stacks);
        files.table.sweep();
        unwinder.sweep(|file| files.table.is_open(file), effects);
        unwinder.stacks.forget_files(|file| files.table.is_kept(file));
    }
}
