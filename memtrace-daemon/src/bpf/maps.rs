//! The daemon's side of the programs' maps.

mod recorders;

use std::{
    fs::File,
    ops::{Deref, DerefMut},
    os::fd::OwnedFd,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Context;
use aya::{
    Ebpf,
    maps::{Array, HashMap, Map, MapData, MapError},
};
use memmap2::MmapOptions;
use memtrace_common::{
    PAGE_SIZE,
    arch::Rule,
    maps::{Losses, NO_TREE, Process, Spent, Tracepoint, counter, heap},
    page_rules::PageRules,
    python::{Interpreter, Loaded},
    site::Site,
};

pub use self::recorders::Refusal;
use super::{Options, command, priority::Unpreempted, programs::descriptor, recorded::Recorders};

/// Lets aya move a type that bytemuck has checked.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` asks for.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// aya wants `&mut` for a write, although each is one system call.
struct Shared<M> {
    map: Mutex<M>,
    /// Whether there are programs that would be skipped while we are preempted in that call.
    has_spares: bool,
}

struct Locked<'a, M> {
    map: MutexGuard<'a, M>,
    _unpreempted: Option<Unpreempted>,
}

impl<M: TryFrom<Map, Error = MapError>> Shared<M> {
    fn take(ebpf: &mut Ebpf, name: &str, has_spares: bool) -> anyhow::Result<Self> {
        Ok(Self { map: Mutex::new(take(ebpf, name)?), has_spares })
    }

    fn lock(&self) -> Locked<'_, M> {
        let map = self.map.lock().unwrap_or_else(PoisonError::into_inner);
        Locked { map, _unpreempted: self.has_spares.then(Unpreempted::begin) }
    }
}

impl<M> Deref for Locked<'_, M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.map
    }
}

impl<M> DerefMut for Locked<'_, M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.map
    }
}

type Table<K, V> = Shared<HashMap<MapData, K, V>>;

pub struct Maps {
    processes: Table<u32, Plain<Process>>,
    sites: Table<u64, Plain<Site>>,
    rules: Table<u64, u64>,
    page_rules: Table<u64, Plain<PageRules>>,
    losses: Table<u64, Plain<Losses>>,
    interpreters: Table<u64, Plain<Interpreter>>,
    loaded: Table<u64, Plain<Loaded>>,
    spent: Table<u64, Plain<Spent>>,
    counters: Shared<Array<MapData, u64>>,
    /// The program behind [`Self::reassign`].
    reassign: OwnedFd,
    /// The program behind [`Self::inode_of`].
    find_inode: OwnedFd,
    /// The program behind [`Self::connect_recorder`].
    connect_recorder: OwnedFd,
    /// The program behind [`Self::forget_samples`].
    forget_sample: OwnedFd,
    pub recorders: Recorders,
    sample_interval: u64,
}

pub(super) fn take<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> anyhow::Result<M> {
    Ok(ebpf.take_map(name).with_context(|| format!("no map {name}"))?.try_into()?)
}

impl Maps {
    pub(super) fn take(ebpf: &mut Ebpf, options: &Options, recorders: Recorders) -> anyhow::Result<Self> {
        let has_spares = options.spares;
        Ok(Self {
            recorders,
            sample_interval: options.sample_interval,
            connect_recorder: descriptor(ebpf, "connect_recorder")?,
            reassign: descriptor(ebpf, "reassign")?,
            find_inode: descriptor(ebpf, "find_inode")?,
            forget_sample: descriptor(ebpf, "forget_sample")?,
            spent: Shared::take(ebpf, "SPENT", has_spares)?,
            processes: Shared::take(ebpf, "PROCESSES", has_spares)?,
            sites: Shared::take(ebpf, "SITES", has_spares)?,
            rules: Shared::take(ebpf, "RULES", has_spares)?,
            page_rules: Shared::take(ebpf, "PAGE_RULES", has_spares)?,
            losses: Shared::take(ebpf, "LOSSES", has_spares)?,
            interpreters: Shared::take(ebpf, "INTERPRETERS", has_spares)?,
            loaded: Shared::take(ebpf, "LOADED", has_spares)?,
            counters: Shared::take(ebpf, "COUNTERS", has_spares)?,
        })
    }

    pub fn process(&self, pid: u32) -> Option<Process> {
        self.processes.lock().get(&pid, 0).ok().map(|process| process.0).filter(|it| it.tree != NO_TREE)
    }

    /// Whether the process `pid` has not exited, and has not moved on from `image`.
    pub fn is_running(&self, pid: u32, image: u64) -> bool {
        self.process(pid).is_some_and(|process| process.image == image)
    }

    /// Every followed process. One that starts or ends meanwhile may be missed, and others listed twice.
    pub fn processes(&self) -> Vec<(u32, Process)> {
        let processes = self.processes.lock();
        let all = processes.iter().flatten().map(|(pid, process)| (pid, process.0));
        all.filter(|(_, process)| process.tree != NO_TREE).collect()
    }

    /// Makes the programs follow `pid`. Fails if they already do.
    pub fn add_process(&self, pid: u32, process: Process) -> Result<(), MapError> {
        self.processes.lock().insert(pid, Plain(process), aya_obj::generated::BPF_NOEXIST.into())
    }

    /// Removes the entry of a process that has exited, and says whether it was still there.
    pub fn remove_process(&self, pid: u32) -> bool {
        self.processes.lock().remove(&pid).is_ok()
    }

    /// Stops following running processes.
    ///
    /// A preempted program may still be using an entry, whose memory the next fork would get. So each is marked first,
    /// and removed once the programs that were running have ended.
    pub fn unfollow(&self, pids: &[u32]) {
        for &pid in pids {
            if self.reassign(pid, NO_TREE, heap::OFF).is_err() {
                self.remove_process(pid);
            }
        }
        // This waits for an RCU grace period. A kernel with `nohz_full` refuses, and we then take the small risk.
        let _ = rustix::thread::membarrier(rustix::thread::MembarrierCommand::Global);
        let mut processes = self.processes.lock();
        for pid in pids {
            if processes.get(pid, 0).is_ok_and(|process| process.0.tree == NO_TREE) {
                let _ = processes.remove(pid);
            }
        }
    }

    /// Gives a followed process another tree, or another way to trace its heap.
    pub fn reassign(&self, pid: u32, tree: u64, heap: u32) -> std::io::Result<()> {
        command::run(&self.reassign, &[pid.into(), tree, heap.into()])?;
        self.instruct_recorders(|other, _| other == pid);
        Ok(())
    }

    /// The [`inode`](memtrace_common::record::Mapping::inode) that a record would name for a mapping of `file`.
    pub fn inode_of(&self, file: &File) -> Option<u64> {
        let mapping = MmapOptions::new().len(PAGE_SIZE).map_raw_read_only(file).ok()?;
        for _ in 0..1000 {
            match command::run(&self.find_inode, &[mapping.as_ptr() as u64]).ok()? {
                // Another of our threads is changing the mappings.
                0 => std::thread::sleep(std::time::Duration::from_micros(50)),
                inode => return Some(inode.into()),
            }
        }
        None
    }

    /// For sampled blocks whose frees no longer matter.
    pub fn forget_samples(&self, books: u64, addresses: &[u64]) {
        for &address in addresses {
            // It can't fail with these arguments.
            let _ = command::run(&self.forget_sample, &[books, address]);
        }
    }

    /// Starts or stops adding up what a tree's probes cost.
    pub fn meter(&self, tree: u64, on: bool) {
        // Without it, there is no estimate.
        let _ = if on {
            self.spent.lock().insert(tree, Plain(Spent::default()), 0)
        } else {
            self.spent.lock().remove(&tree)
        };
    }

    pub fn spent(&self, tree: u64) -> Option<Spent> {
        self.spent.lock().get(&tree, 0).ok().map(|spent| spent.0)
    }

    /// See [`counter::TRAP_TIME`].
    pub fn trap_time(&self) -> u64 {
        self.counters.lock().get(&counter::TRAP_TIME, 0).unwrap_or(0)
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

    pub fn add_page_rules(&self, page: &PageRules) {
        // Without them, the kernel is taught one rule at a time.
        let _ = self.page_rules.lock().insert(page.key, Plain(*page), 0);
    }

    pub fn remove_rule(&self, frame_key: u64) {
        // It may have been pushed out already.
        let _ = self.rules.lock().remove(&frame_key);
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
        self.instruct_recorders(|_, other| other == image);
    }

    /// Makes the programs send each stack and code object again when they next meet it.
    pub fn resend_definitions(&self) {
        let mut counters = self.counters.lock();
        // An array has every index, so neither can fail.
        let epoch = counters.get(&counter::SENT_EPOCH, 0).unwrap_or(0) + 1;
        let _ = counters.set(counter::SENT_EPOCH, epoch, 0);
        self.recorders.bulletin.set_epoch(epoch);
    }

    /// See [`counter::SEEN_BY_SPARE`].
    pub fn seen_by_spare(&self, tracepoint: Tracepoint) -> u64 {
        self.counters.lock().get(&(counter::SEEN_BY_SPARE + tracepoint as u32), 0).unwrap_or(0)
    }

    /// How many events the programs have dropped.
    pub fn lost(&self) -> u64 {
        self.counters.lock().get(&counter::LOST, 0).unwrap_or(0)
    }

    /// How many of those were each image's.
    pub fn losses(&self) -> Vec<(u64, Losses)> {
        self.losses.lock().iter().flatten().map(|(image, losses)| (image, losses.0)).collect()
    }

    pub fn forget_losses(&self, image: u64) {
        let _ = self.losses.lock().remove(&image);
    }
}
