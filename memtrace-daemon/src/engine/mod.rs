//! The thread that owns the books. It takes the kernel's records in order, and jobs in between them.

mod calls;
mod control;
mod python;
mod records;
mod upkeep;

use std::{io, sync::Arc, sync::mpsc::Receiver, thread};

use hashbrown::{HashMap, HashSet};

pub use self::control::Capture;
use self::upkeep::Upkeep;
use crate::{
    kernel::{Delivery, Drain, Maps, Merge, Record},
    process::{End, Ended, Files, Image, ImageId, MappedFile, Mapping, TreeId},
    stack::Unwinder,
    worker::{self, Job, Stopped},
};

/// Something that only the thread that attaches probes can do for a tree.
pub enum Need {
    /// A file has been mapped that may hold an allocator.
    Probes(Arc<MappedFile>),
    /// This process has no probes.
    Scope(u32, ImageId),
    /// The kernel follows this process, but the record of its start was lost.
    Introduction(u32, ImageId),
    /// No process needs the events that were opened for this image any more.
    Close(ImageId),
    /// Its last process has ended.
    Release,
}

pub struct Engine {
    maps: Arc<Maps>,
    traces_heap: bool,
    /// The trees that have probes.
    pub scoped: HashSet<TreeId>,
    ask: Box<dyn Fn(TreeId, Need) + Send>,
    running: HashMap<ImageId, Image>,
    /// How many running images each tree has.
    tree_sizes: HashMap<TreeId, usize>,
    /// The same for each [`Identity::holder`](crate::process::Identity::holder).
    heirs: HashMap<ImageId, usize>,
    ended: Ended,
    /// The images that were last unfollowed. A probe that was under way can still send a record of theirs.
    unfollowed: HashSet<ImageId>,
    files: Files,
    unwinder: Unwinder,
    upkeep: Upkeep,
    events: u64,
    copied_stacks: u64,
    /// Records that belonged to no image that we know.
    strays: u64,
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
        traces_heap: bool,
        keep_ended: usize,
        ask: impl Fn(TreeId, Need) + Send + 'static,
    ) -> Self {
        Self {
            unwinder: Unwinder::new(maps.clone()),
            maps,
            traces_heap,
            scoped: HashSet::new(),
            ask: Box::new(ask),
            running: HashMap::new(),
            tree_sizes: HashMap::new(),
            heirs: HashMap::new(),
            ended: Ended::new(keep_ended),
            unfollowed: HashSet::new(),
            files: Files::default(),
            upkeep: Upkeep::default(),
            events: 0,
            copied_stacks: 0,
            strays: 0,
        }
    }

    /// Starts the thread. It calls `between_batches` several times a second.
    pub fn start(
        mut self,
        deliveries: Receiver<Delivery<Job<Self>>>,
        mut between_batches: impl FnMut() + Send + 'static,
    ) -> io::Result<()> {
        thread::Builder::new().name("engine".into()).spawn(move || {
            // Until we have taught it a rule, the kernel copies whole stacks, which costs the target more.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -10);
            let mut merge = Merge::default();
            for delivery in deliveries {
                match delivery {
                    Delivery::Message(job) => job(&mut self),
                    Delivery::Records(parcel) => {
                        merge.feed(&parcel.batch, |bytes| match Record::decode(bytes) {
                            Some(record) => self.apply(record),
                            None => self.strays += 1,
                        });
                        self.keep_up(parcel.batch.complete_until);
                        between_batches();
                    }
                }
            }
        })?;
        Ok(())
    }

    fn open(&mut self, image: Image) {
        *self.tree_sizes.entry(image.identity.tree).or_default() += 1;
        if let Some(holder) = image.identity.holder {
            *self.heirs.entry(holder).or_default() += 1;
        }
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
    fn take(&mut self, id: ImageId) -> Option<Image> {
        let image = self.running.remove(&id)?;
        if image.python.is_some() {
            self.maps.set_loaded(id.0, None);
        }
        let tree = image.identity.tree;
        if let Some(holder) = image.identity.holder.filter(|&holder| count_down(&mut self.heirs, holder)) {
            (self.ask)(tree, Need::Close(holder));
        }
        if count_down(&mut self.tree_sizes, tree) {
            self.scoped.remove(&tree);
            (self.ask)(tree, Need::Release);
        }
        Some(image)
    }

    fn close(&mut self, id: ImageId, end: End, time: u64) {
        if let Some(image) = self.running.get_mut(&id).filter(|image| image.sharers > 0) {
            image.ended.get_or_insert((end, time));
            return;
        }
        let Some(image) = self.take(id) else { return };
        if let Some(owner) = image.shares.and_then(|owner| self.running.get_mut(&owner)) {
            owner.sharers -= 1;
            if let (owner, Some((end, time))) = (owner.identity.id, owner.ended) {
                self.close(owner, end, time);
            }
        }
        let lost = self.maps.lost_by(id.0);
        if lost > 0 {
            self.maps.forget_losses(id.0);
        }
        if !image.stand_in {
            self.ended.add(image.close(end, time, lost), self.traces_heap);
        }
    }

    /// Adds a mapping that an image has had since `time`.
    fn add_mapping(&mut self, id: ImageId, mapping: Mapping, time: u64) {
        self.look_for_python(id, &mapping);
        let Some(image) = self.running.get_mut(&id) else { return };
        let tree = image.identity.tree;
        if let Some((file, _)) = mapping.file.as_ref().filter(|(file, _)| file.awaits_probes(tree)) {
            (self.ask)(tree, Need::Probes(file.clone()));
        }
        image.map(mapping, time);
    }
}

/// Says whether that was the last.
fn count_down<K: Eq + std::hash::Hash>(counts: &mut HashMap<K, usize>, key: K) -> bool {
    let left = counts.remove(&key).unwrap_or(1) - 1;
    if left > 0 {
        counts.insert(key, left);
    }
    left == 0
}
