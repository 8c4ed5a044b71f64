//! What each of the kernel's records does to the books.

use memtrace_common::{
    maps::Loss,
    record::{Exec, Fork, Standing, action, flag},
    site::domain,
};

use super::{Engine, Need, Request, calls};
use crate::{
    kernel::{Event, Record},
    ledger::At,
    memory::Rss,
    process::{End, HeapMode, Identity, Image, ImageId, Mappings, TreeId, gap::Gap, running, text},
};

impl Engine {
    pub(super) fn apply(&mut self, Record { header, event }: Record) {
        let id = ImageId(header.image);
        let Some(image) = self.running.get_mut(&id) else {
            if let Event::Candidate = event {
                return (self.request)(Request::Consider(header.tid));
            }
            // A thread's last record can come just after that of its process.
            let harmless = matches!(event, Event::ThreadExit)
                || event.is_part_of_another()
                || self.unfollowed.contains_key(&id);
            self.strays += u64::from(!harmless);
            return;
        };
        let at = At { time: header.time, thread: header.tid };
        match event {
            // The kernel may have been told a moment after us.
            Event::Allocate(_) | Event::Fail(_) | Event::Free(_) | Event::Resize(_)
                if image.heap_stopped.is_some() && header.domain() == domain::HEAP => {}
            Event::Allocate(block) => {
                calls::outcome(image, &mut self.unwinder, at, block, self.settings.sample_interval)
            }
            Event::Fail(block) => {
                calls::outcome(image, &mut self.unwinder, at, block, self.settings.sample_interval);
                self.note_gpu_error(id, at.time);
            }
            Event::Paging(record) => {
                calls::paging(image, &mut self.unwinder, at, record);
                if record.action == action::UNMAP {
                    self.unmap(id, record);
                }
                Rss::from_pages(record.resident).into_iter().for_each(|rss| self.note_rss(id, at.time, rss));
            }
            Event::OomKill => self.note_oom_kill(id, at.time),
            Event::Candidate => {}
            Event::Free(address) if header.domain() == domain::HEAP => image.memory.heap.free(at, address),
            Event::Free(address) => image.memory.free(at, header.domain(), address),
            Event::Resize(address) => return image.memory.heap.begin_resize(at, address),
            Event::ResizeFreed => image.memory.heap.end_resize(at, true),
            Event::Report(report) => {
                calls::report(image, &mut self.unwinder, at, report);
                self.note_gpu_error(id, at.time);
            }
            Event::Stack(walk, addresses) => {
                return self.unwinder.define(image, walk, addresses);
            }
            Event::PythonStack(frames) => return image.stacks.add_python_frames(header, frames),
            Event::CodePiece(piece, bytes) => return self.unwinder.add_code_piece(image, piece, bytes),
            Event::StackPage(page, bytes) => return image.stacks.add_page(page, bytes),
            Event::StackCopy(walk, addresses) => {
                self.copied_stacks += 1;
                return self.unwinder.finish(image, walk, addresses);
            }
            Event::ThreadExit => {
                image.memory.end_thread(at);
                image.stacks.end_thread(header.tid);
            }
            Event::Fork(fork) => {
                let mut child = forked(image, fork);
                if self.maps.lost_by(image.shares.unwrap_or(id).0)[Loss::MappingDropped as usize] > 0 {
                    child.note(Gap::MappingMissed);
                }
                self.start_image(child, header.flags, Gap::AttachedLate);
            }
            Event::Exec(exec, arguments) => {
                let next = replaced(image, exec, arguments);
                self.start_image(next, header.flags, Gap::ProbesDropped);
                self.close(id, End::Exec, header.time);
            }
            Event::Exit(status) => self.close(id, End::Exit(Some(status)), header.time),
            Event::Mapping(mapping) => {
                let tree = image.identity.tree;
                self.map(id, tree, mapping)
            }
            Event::MappingMissed => {
                let pid = image.identity.pid;
                let found = running::executable_mappings(pid);
                if self.maps.is_running(pid, id.0) {
                    self.describe(id, found);
                } else {
                    image.note(Gap::MappingMissed);
                }
            }
        }
        self.events += 1;
    }

    fn start_image(&mut self, mut image: Image, flags: u16, if_out_of_scope: Gap) {
        let Identity { tree, pid, id, owner, .. } = image.identity;
        let state = self.tree(tree);
        if state.requester.is_some_and(|requester| owner != Some(requester)) {
            self.ask(tree, Need::Expulsion(pid));
        } else if state.scoped && flags & flag::OUT_OF_SCOPE != 0 {
            image.note(if_out_of_scope);
            image.identity.holder = Some(id);
            self.ask(tree, Need::Scope(pid, id));
        }
        self.open(image);
    }
}

fn placed(earlier: &Identity, Standing { tree, heap }: Standing) -> Identity {
    Identity {
        tree: TreeId(tree),
        heap: HeapMode::from_code(heap as u32),
        oom_killed: false,
        ..earlier.clone()
    }
}

fn forked(parent: &Image, fork: &Fork) -> Image {
    let identity = Identity {
        id: ImageId(fork.child),
        parent: parent.visible_id(),
        pid: fork.pid as u32,
        parent_pid: parent.identity.pid,
        started: fork.header.time,
        forked: true,
        ..placed(&parent.identity, fork.standing)
    };
    let mut child = Image::new(identity, parent.mappings.clone());
    (child.above_threshold, child.memory.rss.last) = (parent.above_threshold, parent.memory.rss.last);
    child.python = parent.python.clone();
    child.gaps.extend(parent.gaps.iter().filter(|gap| gap.is_inherited(child.identity.heap, false)).cloned());
    child.stand_in = fork.header.flags & flag::SHARES_MEMORY != 0;
    child.shares = child.stand_in.then(|| parent.shares.unwrap_or(parent.identity.id));
    child
}

fn replaced(old: &Image, exec: &Exec, arguments: &[u8]) -> Image {
    let identity = Identity {
        id: ImageId(exec.next),
        parent: old.visible_id(),
        command: text::arguments(arguments, exec.header.flags & flag::CUT != 0).into(),
        label: String::new(),
        started: exec.header.time,
        forked: false,
        uid: Some(exec.uid),
        owner: (exec.privileged == 0).then_some(exec.uid),
        ..placed(&old.identity, exec.standing)
    };
    let mut next = Image::new(identity, Mappings::default());
    next.gaps.extend(old.gaps.iter().filter(|gap| gap.is_inherited(next.identity.heap, true)).cloned());
    next
}
