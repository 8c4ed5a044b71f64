//! An engine with a made-up kernel and daemon around it.
//!
//! `kernel` sends it records, `daemon` carries out its effects and answers its questions, and `reading` gets figures
//! out of it. Each call returns once the engine has done all that it can.

mod daemon;
mod files;
mod kernel;
mod reading;

use std::{collections::BTreeMap, sync::Arc};

use hashbrown::HashSet;

pub use self::{
    daemon::{Asked, Seen},
    files::*,
    kernel::{Process, STACK_POINTER},
};
pub use crate::{
    HeapMode, ImageId, SECOND, TreeId,
    domain::Domain,
    engine::{Engine, Query, Settings},
    event::Event,
    ledger::Amount,
    process::{End, Gap},
};
use crate::{
    file::MappedFile,
    process::{Identity, Role},
    question::{Question, Ticket},
};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

pub const TREE: TreeId = TreeId(1);
pub const OTHER_TREE: TreeId = TreeId(2);

/// The user of every process.
pub const USER: u32 = 1000;

pub const SETTINGS: Settings = Settings {
    keep_ended: 1000,
    max_memory: 1024 * MIB,
    sample_interval: 512 * KIB,
    rss_threshold: None,
    saves_incidents: true,
};

const BETWEEN_TICKS: u64 = SECOND / 10;

pub struct Harness {
    pub engine: Engine,
    pub now: u64,
    /// The effects so far.
    pub seen: Seen,

    /// Questions about these files go into `unanswered`.
    pub stalled: Vec<File>,
    /// Whether all questions do.
    pub stalls_everything: bool,
    pub unanswered: Vec<(Ticket, Question)>,
    /// Whether a file that needs probes turns out to have had them all along. If not, the test attaches them.
    pub probes_in_time: bool,
    /// What `/proc/PID/maps` lists; `None` if the process has gone.
    pub proc_maps: Option<Vec<File>>,
    /// See [`Event::Tick`].
    pub names_weight: usize,
    /// While this is set, the kernel's records never reach the engine.
    pub drops_records: bool,

    /// The processes that the kernel follows.
    followed: BTreeMap<ImageId, Process>,
    /// The stacks that the kernel has sent, and now names by their ids alone.
    sent_stacks: HashSet<(ImageId, u64)>,
    /// The engine's own value for each file that it has asked to have probed.
    probed_files: BTreeMap<&'static str, Arc<MappedFile>>,
    last_id: u32,
}

impl Harness {
    pub fn new() -> Self {
        Self::with(SETTINGS)
    }

    pub fn with(settings: Settings) -> Self {
        let mut harness = Self {
            engine: Engine::new(settings),
            now: 100 * SECOND,
            seen: Seen::default(),
            stalled: Vec::new(),
            stalls_everything: false,
            unanswered: Vec::new(),
            probes_in_time: true,
            proc_maps: None,
            names_weight: 0,
            drops_records: false,
            followed: BTreeMap::new(),
            sent_stacks: HashSet::new(),
            probed_files: BTreeMap::new(),
            last_id: 100,
        };
        harness.engine.add_tree(TREE, None);
        harness.engine.add_tree(OTHER_TREE, None);
        harness
    }

    /// A harness, and a process in it that has loaded [`APP`] and [`LIBC`], and whose every call is traced.
    pub fn with_process() -> (Self, Process) {
        let mut harness = Self::new();
        let process = harness.launch(TREE, HeapMode::Exact);
        (harness, process)
    }

    /// Starts a command as `memtracectl run` does. It loads [`APP`] and [`LIBC`].
    pub fn launch(&mut self, tree: TreeId, heap: HeapMode) -> Process {
        let launcher = self.add_process(tree, heap, Role::Launcher);
        self.exec_app(launcher)
    }

    /// Follows a process that is running already, and has loaded these files.
    pub fn attach(&mut self, tree: TreeId, files: &[File]) -> Process {
        let process = self.add_process(tree, HeapMode::Exact, Role::Program);
        self.command(|engine| {
            engine.add_gap(process.image, Gap::AttachedLate);
            engine.add_found_mappings(process.image, files.iter().map(|file| file.found_mapping()).collect());
        });
        process
    }

    fn add_process(&mut self, tree: TreeId, heap: HeapMode, role: Role) -> Process {
        let pid = self.new_id();
        let image = ImageId(pid.into());
        let process = Process { image, books: image, pid, tid: pid, tree, heap };
        let identity =
            Identity { owner: Some(USER), ..Identity::new(image, tree, heap, pid, self.advance()) };
        self.command(|engine| engine.add_process(identity, role));
        self.followed.insert(image, process);
        process
    }

    /// Gives the engine one of the follower's orders.
    pub fn command<T>(&mut self, order: impl FnOnce(&mut Engine) -> T) -> T {
        self.advance();
        let result = order(&mut self.engine);
        self.settle();
        result
    }

    pub fn event(&mut self, event: Event) {
        self.command(|engine| engine.handle(event));
    }

    /// Lets time pass, with ticks.
    pub fn wait(&mut self, duration: u64) {
        for _ in 0..duration.div_ceil(BETWEEN_TICKS) {
            self.now += BETWEEN_TICKS;
            self.event(Event::Tick { complete_until: self.now, names_weight: self.names_weight });
        }
    }

    /// Moves the clock on by a little, so that no two things happen at once. Returns the moment in between.
    pub fn advance(&mut self) -> u64 {
        self.now += 2;
        self.engine.set_time(self.now);
        self.now - 1
    }

    fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }
}

pub fn amount(bytes: u64, count: u64) -> Amount {
    Amount { bytes, count }
}
