//! Reading processes' proportional set sizes, sparingly: the kernel walks their page tables for it.

use std::sync::{Mutex, PoisonError};

use hashbrown::HashMap;
use memtrace_proto::{Process, process::State};

use crate::linux::{clock, process};

/// A figure is reused for this many times as long as it took to read, so reading takes 1% of the time at most.
const REUSE_FACTOR: u64 = 100;

/// By the process's id: the figure, and until when it stands.
#[derive(Default)]
pub struct Pss(Mutex<HashMap<u64, (Option<u64>, u64)>>);

impl Pss {
    pub fn fill(&self, processes: &mut [Process]) {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|_, (_, until)| *until > clock::now());
        for process in processes.iter_mut().filter(|process| process.state() == State::Running) {
            let read = || {
                let start = clock::now();
                let pss = process::pss(process.pid);
                (pss, start + (clock::now() - start) * REUSE_FACTOR)
            };
            let (pss, _) = *known.entry(process.id).or_insert_with(read);
            // It was read a moment after the resident set, which it can't exceed.
            process.footprint.iter_mut().for_each(|it| it.pss_bytes = pss.map(|pss| pss.min(it.rss_bytes)));
        }
    }
}
