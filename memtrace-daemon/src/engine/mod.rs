//! The thread that owns the books. It takes the kernel's records in order, and jobs in between them.

mod calls;
mod control;
mod file_users;
mod files;
mod notices;
mod pressure;
mod python;
mod records;
mod trees;
mod upkeep;

use std::{io, sync::Arc, sync::mpsc::Receiver};

use hashbrown::HashMap;

pub use self::{
    control::{Capture, Query},
    file_users::Expected,
    files::Closing,
    notices::{Listener, Notice},
    trees::Member,
};
use self::{
    file_users::FileUsers, files::Closings, notices::Incidents, pressure::Pressure, trees::TreeState,
    upkeep::Upkeep,
};
use crate::{
    clock,
    health::Health,
    kernel::{Delivery, Drain, Maps, Merge, Record, Skips},
    process::{End, Ended, FileId, Files, Image, ImageId, MappedFile, TreeId},
    stack::Unwinder,
    worker::{self, Job, Stopped},
};

/// Something that only the thread that attaches probes can do for a tree.
pub enum Need {
    /// A file has been mapped that may hold an allocator.
    Probes(Arc<MappedFile>),
    /// These files have had no user for a while.
    Unprobe(Vec<FileId>),
    /// This image has loaded Python, and may go on to load the libraries of its environment.
    Libraries(ImageId),
    /// This process has no probes.
    Scope(u32, ImageId),
    /// The kernel follows this process, but the record of its start was lost.
    Introduction(u32, ImageId),
    /// No process needs the events that were opened for this image any more.
    Close(ImageId),
    /// This process is not the user's who asked for the tree.
    Expulsion(u32),
    /// Its last process has ended.
    Release,
}

/// What the engine tells the thread that attaches probes.
pub enum Request {
    For(TreeId, Need),
    /// This process is not followed, and may be one to choose.
    Consider(u32),
    /// A second has passed.
    Tick,
}

pub struct Settings {
    pub keep_ended: usize,
    pub max_memory: u64,
    pub sample_interval: u64,
    pub rss_threshold: Option<u64>,
}

pub struct Engine {
    maps: Arc<Maps>,
    settings: Settings,
    request: Box<dyn Fn(Request) + Send>,
    listener: Box<dyn Listener>,
    running: HashMap<ImageId, Image>,
    trees: HashMap<TreeId, TreeState>,
    /// How many running images each [`Identity::holder`](crate::process::Identity::holder) has.
    heirs: HashMap<ImageId, usize>,
    ended: Ended,
    /// The images that have just been unfollowed, and when. A probe that was under way can still send a record of theirs.
    unfollowed: HashMap<ImageId, u64>,
    files: Files,
    users: FileUsers,
    closings: Closings,
    unwinder: Unwinder,
    upkeep: Upkeep,
    pressure: Pressure,
    incidents: Incidents,
    events: u64,
    copied_stacks: u64,
    /// Records that belonged to no image that we know.
    strays: u64,
    /// Events that the kernel has kept from the programs.
    skipped_runs: u64,
    /// When some were last counted, and how many.
    last_skipped: (u64, u64),
}

#[derive(Clone)]
pub struct EngineHandle(pub Drain<Job<Engine>>);

impl EngineHandle {
    /// Runs `work` once all that has happened so far is in the books.
    pub fn call<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine) -> R + Send + 'static,
    ) -> Result<R, Stopped> {
        worker::call(|job| self.0.post(job), work)
    }

    /// The same, without waiting.
    pub fn post(&self, work: impl FnOnce(&mut Engine) + Send + 'static) {
        self.0.post(Box::new(work));
    }
}

impl Engine {
    pub fn new(
        maps: Arc<Maps>,
        settings: Settings,
        request: impl Fn(Request) + Send + 'static,
        listener: impl Listener + 'static,
    ) -> Self {
        let kernel = maps.clone();
        Self {
            files: Files::new(move |file| kernel.inode_of(file)),
            unwinder: Unwinder::new(maps.clone()),
            maps,
            request: Box::new(request),
            listener: Box::new(listener),
            running: HashMap::new(),
            trees: HashMap::new(),
            heirs: HashMap::new(),
            ended: Ended::new(settings.keep_ended),
            settings,
            pressure: Pressure::default(),
            incidents: Incidents::default(),
            unfollowed: HashMap::new(),
            users: FileUsers::default(),
            closings: Closings::default(),
            upkeep: Upkeep::default(),
            events: 0,
            copied_stacks: 0,
            strays: 0,
            skipped_runs: 0,
            last_skipped: (0, 0),
        }
    }

    /// Starts the thread. It calls `between_batches` several times a second.
    pub fn start(
        mut self,
        deliveries: Receiver<Delivery<Job<Self>>>,
        mut skips: Skips,
        health: Health,
        mut between_batches: impl FnMut() + Send + 'static,
    ) -> io::Result<()> {
        health.clone().spawn("engine", move || {
            // Until we have taught it a rule, the kernel copies whole stacks, which costs the target more.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -10);
            let mut merge = Merge::default();
            for delivery in deliveries {
                match delivery {
                    Delivery::Message(job) => health.guard(|| job(&mut self)),
                    // The probes are on their way off, so the books stay as they were.
                    Delivery::Records(_) if health.failed_thread().is_some() => {}
                    Delivery::Records(parcel) => health.guard(|| {
                        self.note_skipped_runs(skips.count_new(&self.maps));
                        merge.feed(&parcel.batch, |bytes| match Record::decode(bytes) {
                            Some(record) => self.apply(record),
                            None => self.strays += 1,
                        });
                        self.keep_up(parcel.batch.complete_until);
                        between_batches();
                    }),
                }
                health.note_progress();
            }
        })
    }

    /// They may be of any process that is running, or whose start is still on its way to us.
    fn note_skipped_runs(&mut self, runs: u64) {
        if runs > 0 && !self.running.is_empty() {
            self.skipped_runs += runs;
            self.last_skipped = (clock::now(), runs);
            self.running.values_mut().for_each(|image| image.skipped_runs += runs);
        }
    }

    fn ask(&self, tree: TreeId, need: Need) {
        (self.request)(Request::For(tree, need));
    }

    fn open(&mut self, mut image: Image) {
        let (counted, runs) = self.last_skipped;
        if image.identity.started < counted {
            image.skipped_runs = runs;
        }
        self.join(image.identity.tree, image.identity.holder);
        for used in image.files.values_mut() {
            used.coverage = self.users.add(image.identity.tree, &used.file, image.identity.heap.is_on());
        }
        self.announce_start(&image);
        if let Some(owner) = image.shares.and_then(|owner| self.running.get_mut(&owner)) {
            owner.sharers += 1;
        }
        if let Some((_, loaded)) = image.python {
            self.maps.set_loaded(image.identity.id.0, Some(loaded));
        }
        self.upkeep.note_start(&image.identity);
        self.running.insert(image.identity.id, image);
    }

    /// Takes an image out of the running ones.
    fn take(&mut self, id: ImageId, time: u64) -> Option<Image> {
        let mut image = self.running.remove(&id)?;
        if image.python.is_some() {
            self.maps.set_loaded(id.0, None);
        }
        image.files_in_use().for_each(|file| self.users.remove(image.identity.tree, file.id, time));
        self.leave(image.identity.tree, image.identity.holder);
        self.maps.forget_samples(id.0, &image.memory.heap.freeze());
        Some(image)
    }

    fn close(&mut self, id: ImageId, end: End, time: u64) {
        if let Some(image) = self.running.get_mut(&id).filter(|image| image.sharers > 0) {
            image.ended.get_or_insert((end, time));
            return;
        }
        let Some(image) = self.take(id, time) else { return };
        if let Some(owner) = image.shares.and_then(|owner| self.running.get_mut(&owner)) {
            owner.sharers -= 1;
            if let (owner, Some((end, time))) = (owner.identity.id, owner.ended) {
                self.close(owner, end, time);
            }
        }
        let lost = self.maps.lost_by(id.0);
        if lost.iter().any(|&count| count > 0) {
            self.maps.forget_losses(id.0);
        }
        if !image.stand_in {
            self.announce_end(&image, end, time);
            let mut summary = image.close(end, time, lost);
            self.make_room_for(&mut summary);
            let summary = Arc::new(summary);
            if summary.perf_map.is_some() {
                self.listener.close(Closing::PerfMap(summary.clone()));
            }
            self.ended.add(summary);
        }
    }
}
