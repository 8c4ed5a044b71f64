//! The daemon's side of the programs' maps.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use aya::{
    Ebpf,
    maps::{Array, HashMap, Map, MapData, MapError},
};
use memtrace_common::{
    maps::{Process, Site, counter},
    python::{Interpreter, Loaded},
    x86_64::Rule,
};

/// Lets aya move a type that bytemuck has checked.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` asks for.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// aya wants `&mut` for a write, although each is one system call.
struct Shared<K, V>(Mutex<HashMap<MapData, K, V>>);

impl<K, V> Shared<K, V> {
    fn lock(&self) -> MutexGuard<'_, HashMap<MapData, K, V>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Maps {
    processes: Shared<u32, Plain<Process>>,
    sites: Shared<u64, Plain<Site>>,
    rules: Shared<u64, u64>,
    losses: Shared<u64, u64>,
    interpreters: Shared<u64, Plain<Interpreter>>,
    loaded: Shared<u64, Plain<Loaded>>,
    counters: Mutex<Array<MapData, u64>>,
}

fn take<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> anyhow::Result<M> {
    Ok(ebpf.take_map(name).with_context(|| format!("no map {name}"))?.try_into()?)
}

impl Maps {
    pub(super) fn take(ebpf: &mut Ebpf) -> anyhow::Result<Self> {
        Ok(Self {
            processes: Shared(Mutex::new(take(ebpf, "PROCESSES")?)),
            sites: Shared(Mutex::new(take(ebpf, "SITES")?)),
            rules: Shared(Mutex::new(take(ebpf, "RULES")?)),
            losses: Shared(Mutex::new(take(ebpf, "LOSSES")?)),
            interpreters: Shared(Mutex::new(take(ebpf, "INTERPRETERS")?)),
            loaded: Shared(Mutex::new(take(ebpf, "LOADED")?)),
            counters: Mutex::new(take(ebpf, "COUNTERS")?),
        })
    }

    pub fn process(&self, pid: u32) -> Option<Process> {
        self.processes.lock().get(&pid, 0).ok().map(|process| process.0)
    }

    /// Whether the process `pid` has not exited, and has not moved on from `image`.
    pub fn is_running(&self, pid: u32, image: u64) -> bool {
        self.process(pid).is_some_and(|process| process.image == image)
    }

    /// Every followed process. One that starts or ends meanwhile may be missed, and others listed twice.
    pub fn processes(&self) -> Vec<(u32, Process)> {
        self.processes.lock().iter().flatten().map(|(pid, process)| (pid, process.0)).collect()
    }

    /// Makes the programs follow `pid`. Fails if they already do.
    pub fn add_process(&self, pid: u32, process: Process) -> Result<(), MapError> {
        self.processes.lock().insert(pid, Plain(process), aya_obj::generated::BPF_NOEXIST.into())
    }

    /// Says whether the process was still there.
    pub fn remove_process(&self, pid: u32) -> bool {
        self.processes.lock().remove(&pid).is_ok()
    }

    pub fn add_site(&self, key: u64, site: Site) -> Result<(), MapError> {
        self.sites.lock().insert(key, Plain(site), 0)
    }

    pub fn remove_site(&self, key: u64) {
        let _ = self.sites.lock().remove(&key);
    }

    pub fn add_rule(&self, frame_key: u64, rule: Rule) {
        // Without the rule the kernel sends another copy, and we try again.
        let _ = self.rules.lock().insert(frame_key, rule.to_bits(), 0);
    }

    pub fn add_interpreter(&self, file_key: u64, interpreter: Interpreter) {
        // Without it, stacks lack their Python frames, and say so. The same goes for the next.
        let _ = self.interpreters.lock().insert(file_key, Plain(interpreter), 0);
    }

    pub fn set_loaded(&self, image: u64, loaded: Option<Loaded>) {
        let _ = match loaded {
            Some(loaded) => self.loaded.lock().insert(image, Plain(loaded), 0),
            None => self.loaded.lock().remove(&image),
        };
    }

    fn counters(&self) -> MutexGuard<'_, Array<MapData, u64>> {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the programs send each stack and code object again when they next meet it.
    pub fn resend_definitions(&self) -> Result<(), MapError> {
        let mut counters = self.counters();
        let epoch = counters.get(&counter::SENT_EPOCH, 0)?;
        counters.set(counter::SENT_EPOCH, epoch + 1, 0)
    }

    /// How many events the programs have dropped.
    pub fn lost(&self) -> u64 {
        self.counters().get(&counter::LOST, 0).unwrap_or(0)
    }

    /// How many of those were `image`'s.
    pub fn lost_by(&self, image: u64) -> u64 {
        self.losses.lock().get(&image, 0).unwrap_or(0)
    }

    pub fn forget_losses(&self, image: u64) {
        let _ = self.losses.lock().remove(&image);
    }
}
