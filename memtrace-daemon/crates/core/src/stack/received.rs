//! The stacks, and the parts of stacks, that the kernel has sent for one image.

use hashbrown::HashMap;
use memtrace_common::{
    MAX_FRAMES,
    record::{self, COPIED_STACK, Header, StackPage, Walk},
};

use super::{CopiedPages, StackRef, ids::StackIds, python::Codes};

/// What is kept for a thread that has sent the parts of a stack and no walk yet, at most.
const PARTS_WEIGHT: usize = size_of::<Parts>() + MAX_FRAMES * size_of::<record::PythonFrame>();

/// What a thread has sent ahead of a walk.
#[derive(Default)]
pub struct Parts {
    time: u64,
    pub pages: CopiedPages,
    pub python: Vec<record::PythonFrame>,
}

/// The stacks that one image's records can refer to.
#[derive(Default)]
pub struct ImageStacks {
    by_id: StackIds,
    /// By thread.
    parts: HashMap<u32, Parts>,
    /// By thread, the stack from its last copy.
    copied: HashMap<u32, StackRef>,
    pub codes: Codes,
}

impl ImageStacks {
    #[inline]
    pub fn get(&self, tid: u32, id: u64) -> Option<&StackRef> {
        if id == COPIED_STACK { self.copied.get(&tid) } else { self.by_id.get(id) }
    }

    /// Says that `id` is soon to be defined or looked up.
    #[inline]
    pub fn prefetch(&self, id: u64) {
        self.by_id.prefetch(id);
    }

    /// Parts with another time belong to a walk that was never sent.
    fn parts(&mut self, header: &Header) -> &mut Parts {
        let parts = self.parts.entry(header.tid).or_default();
        if parts.time != header.time {
            *parts = Parts { time: header.time, ..Parts::default() };
        }
        parts
    }

    pub fn take_parts(&mut self, header: &Header) -> Parts {
        self.parts.remove(&header.tid).filter(|parts| parts.time == header.time).unwrap_or_default()
    }

    /// Undoes [`Self::take_parts`], for a walk that has to wait.
    pub fn put_back(&mut self, header: &Header, parts: Parts) {
        self.parts.insert(header.tid, parts);
    }

    /// From now on, records name `stack` by the id of `walk`.
    pub fn define(&mut self, walk: &Walk, stack: StackRef) {
        self.by_id.define(walk.id, stack, walk.header.time);
    }

    /// From now on, the thread's records name `stack` by [`COPIED_STACK`].
    pub fn set_copied(&mut self, tid: u32, stack: StackRef) {
        self.copied.insert(tid, stack);
    }

    pub fn add_page(&mut self, page: &StackPage, bytes: &[u8]) {
        self.parts(&page.header).pages.add(page.address, bytes);
    }

    pub fn add_python_frames(&mut self, header: &Header, frames: &[record::PythonFrame]) {
        // One more than a stack holds shows that there were too many.
        self.parts(header).python = frames[..frames.len().min(MAX_FRAMES + 1)].into();
    }

    pub fn end_thread(&mut self, tid: u32) {
        self.parts.remove(&tid);
        self.copied.remove(&tid);
        self.codes.end_thread(tid);
    }

    /// About how much memory the ids and the code objects take, without their stacks.
    pub fn weight(&self) -> usize {
        self.by_id.weight() + self.parts.len() * PARTS_WEIGHT + self.codes.weight()
    }

    /// The own weights of their stacks, which can't be dropped while the kernel may use the ids.
    pub fn weight_of_stacks(&self) -> usize {
        self.by_id.stacks().map(StackRef::weight).sum()
    }

    /// Drops the ids that were last sent before `time`. The kernel must have been told to send them again.
    pub fn forget_before(&mut self, time: u64) {
        self.by_id.forget_before(time);
        self.codes.forget_before(time);
    }
}
