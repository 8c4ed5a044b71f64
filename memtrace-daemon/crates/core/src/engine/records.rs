//! What each of the kernel's records does to the books.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use memtrace_common::{
    PAGE_SIZE,
    maps::{FileStamp, Loss},
    record::{self, action, flag},
    site::domain,
};

use super::{Engine, calls, parking::QueueId};
use crate::{
    ImageId,
    domain::Rss,
    effect::{Effect, Need, Request},
    file::{MappedFile, Mapping},
    ledger::At,
    process::{End, Gap, Identity, Image},
    question::{FileMapping, Question},
    record::{Body, Record},
};

impl Engine {
    /// Takes the kernel's next record. They must come in order of time, and be aligned to eight bytes.
    #[inline]
    pub fn record(&mut self, bytes: &[u8]) {
        if self.parking.is_empty() || !self.park(bytes) {
            self.apply_or_ask(bytes);
        }
    }

    /// Takes a first look at a record that has yet to get its turn, and teaches the kernel a rule that it has lacked.
    /// Until then the target copies its stack at each call, which would put the engine further behind.
    #[inline]
    pub fn preview(&mut self, bytes: &[u8]) {
        if let Some(Record { header, body: Body::StackCopy(walk, _) | Body::Stack(walk, _) }) =
            Record::decode(bytes)
            && let Some(image) = self.processes.running.get(&ImageId(header.image))
        {
            self.unwinder.teach_early(image, walk, self.now, &mut self.effects);
        }
    }

    /// Takes one step with the parked records that no longer have to wait. False if there is none to take.
    pub fn resume(&mut self) -> bool {
        if let Some(parked) = self.parking.next() {
            self.apply_or_ask(parked.bytes());
            return true;
        }
        // The overdue records that were just booked may have asked new questions, with more overdue ones behind them.
        if self.parking.has_overdue {
            self.give_up_overdue();
        }
        self.parking.has_overdue
    }

    /// Books an image's parked records now, without the answers that they wait for.
    pub(super) fn flush_parked(&mut self, id: ImageId) {
        while let Some(queue) = self.queue_of(id) {
            self.give_up(self.parking.awaited_by(queue));
            while self.resume() {}
        }
    }

    /// The queue that an image's records have to join, if any.
    fn queue_of(&self, id: ImageId) -> Option<QueueId> {
        let of_vfork_parent = || self.parking.queue_of(self.processes.running.get(&id)?.books_id());
        self.parking.queue_of(id).or_else(of_vfork_parent)
    }

    /// Parks a record if those before it are parked, and says whether it has.
    fn park(&mut self, bytes: &[u8]) -> bool {
        let Some(record) = Record::decode(bytes) else { return false };
        let queue = self.queue_of(ImageId(record.header.image));
        queue.map(|queue| self.parking.park(queue, &record, bytes, self.now)).is_some()
    }

    fn apply_or_ask(&mut self, bytes: &[u8]) {
        let Some(record) = Record::decode(bytes) else {
            self.processes.losses.strays += 1;
            return;
        };
        let header = record.header;
        if let Err(question) = self.apply(record)
            && let Some(image) = self.processes.running.get(&ImageId(header.image))
        {
            let queue = self.parking.ask(image, header.time, self.now, question, &mut self.effects);
            self.parking.park_first(queue, bytes, self.now);
        }
    }

    /// Fails with what has to be known first.
    #[inline]
    fn apply(&mut self, Record { header, body }: Record) -> Result<(), Question> {
        let id = ImageId(header.image);
        let Some(image) = self.processes.running.get_mut(&id) else {
            self.apply_to_unknown(header, &body);
            return Ok(());
        };
        let at = At { time: header.time, thread: header.tid };
        let effects = &mut self.effects;
        let stacks = &mut self.unwinder.stacks;
        self.tally.events += u64::from(!body.is_part_of_another());
        match body {
            // Its heap is off, but calls that were traced before the kernel heard of that can still arrive.
            Body::Allocate(_) | Body::Fail(_) | Body::Free(_) | Body::Resize(_)
                if image.heap.stopped.is_some() && header.domain() == domain::HEAP => {}
            Body::Calls(_) if image.heap.stopped.is_some() => {}
            Body::Calls(recorded) => {
                calls::recorded(image, stacks, recorded);
                self.tally.events += recorded.len().saturating_sub(1) as u64;
            }
            Body::Recorder => image.heap.add_recorder(header.flags & flag::OBJECTS != 0),
            Body::CallsLost(count) => self.processes.losses.add_recorders(id, count),
            Body::RingsDamaged => image.gaps.add(Gap::RingsDamaged),
            Body::Allocate(block) => calls::outcome(image, stacks, at, block, self.settings.sample_interval),
            Body::Free(address) if header.domain() == domain::HEAP => image.memory.heap.free(at, address),
            Body::Free(address) => image.memory.free(at, header.domain(), address),
            Body::Resize(address) => image.memory.heap.begin_resize(at, address),
            Body::ResizeFreed => image.memory.heap.end_resize(at, true),
            Body::Fail(block) => {
                calls::outcome(image, stacks, at, block, self.settings.sample_interval);
                self.alerts.check_gpu(image, at.time, effects);
                self.report_due_incidents();
            }
            Body::Report(report) => {
                calls::report(image, stacks, at, report);
                self.alerts.check_gpu(image, at.time, effects);
                self.report_due_incidents();
            }
            Body::Paging(record) => {
                calls::paging(image, stacks, at, record);
                if record.action == action::UNMAP {
                    self.files.unmap(image, record);
                }
                if let Some(rss) = Rss::from_pages(record.resident) {
                    let rss = Rss { peak: record.peak_pages.saturating_mul(PAGE_SIZE as u64), ..rss };
                    self.alerts.note_rss(image, at.time, rss, effects);
                    self.report_due_incidents();
                }
            }
            Body::OomKill => {
                self.alerts.note_oom_kill(image, at.time);
                self.report_due_incidents();
            }

            Body::Stack(walk, addresses) => {
                self.unwinder.define(image, walk, addresses, self.now, effects)?;
                self.upkeep.definitions.count += 1;
            }
            Body::StackCopy(walk, addresses) => {
                self.unwinder.finish(image, walk, addresses, self.now, effects)?;
                self.tally.copied_stacks += 1;
            }
            Body::StackPage(page, bytes) => image.stacks.add_page(page, bytes),
            Body::PythonStack(frames) => image.stacks.add_python_frames(header, frames),
            Body::CodePiece(piece, bytes) => self.unwinder.add_code_piece(image, piece, bytes)?,

            Body::Mapping(record) => self.apply_mapping(id, record),
            Body::MappingMissed => {
                let question = Question::Mappings { image: id, pid: image.identity.pid };
                self.parking.ask(image, at.time, self.now, question, effects);
            }
            Body::Fork(fork) => {
                let mut child = image.fork(fork);
                if self.processes.losses.of(image.books_id())[Loss::MappingDropped as usize] > 0 {
                    child.gaps.add(Gap::MappingMissed);
                }
                self.alerts.note_fork(id, child.identity.id);
                self.start(child, header.flags, Gap::AttachedLate);
            }
            Body::Exec(exec, arguments) => {
                image.memory.rss.end(exec.peak_pages);
                let next = image.exec(exec, arguments);
                self.start(next, header.flags, Gap::ProbesDropped);
                self.close(id, End::Exec, at.time);
            }
            Body::ThreadExit => {
                image.memory.end_thread(at);
                image.stacks.end_thread(header.tid);
            }
            Body::Exit(exit) => {
                image.memory.rss.end(exit.peak_pages);
                self.close(id, End::Exit(Some(exit.status as u32)), at.time);
            }
            Body::Candidate => {}
        }
        Ok(())
    }

    fn apply_to_unknown(&mut self, header: &record::Header, body: &Body) {
        match body {
            Body::Candidate => self.effects.push(Effect::Follower(Request::Consider(header.tid))),
            // A thread's last record can come just after that of its process.
            Body::ThreadExit => {}
            _ if body.is_part_of_another() || self.processes.was_unfollowed(ImageId(header.image)) => {}
            _ => self.processes.losses.strays += 1,
        }
    }

    /// Opens books for an image that a fork or an exec has started. It gets `if_unprobed` if it has no probes.
    fn start(&mut self, mut image: Image, flags: u16, if_unprobed: Gap) {
        let Identity { tree, pid, id, owner, .. } = image.identity;
        let state = self.processes.trees.entry(tree);
        if state.requester.is_some_and(|requester| owner != Some(requester)) {
            self.effects.need(tree, Need::Expel(pid));
        } else if state.needs_events && flags & flag::OUT_OF_SCOPE != 0 {
            image.gaps.add(if_unprobed);
            image.identity.events_of = Some(id);
            self.effects.need(tree, Need::Attach { image: id, pid });
        }
        self.open(image);
    }

    fn apply_mapping(&mut self, id: ImageId, record: &record::Mapping) {
        let header = &record.header;
        if record.stamp == FileStamp::default() {
            return self.map(id, Mapping { start: record.start, end: record.end, file: None }, header.time);
        }
        let Some(image) = self.processes.running.get(&id) else { return };
        let is_vdso = record.stamp == FileStamp::VDSO;
        let mapping = FileMapping {
            image: id,
            tree: image.identity.tree,
            uid: image.identity.uid,
            parent_pid: image.identity.parent_pid,
            tid: header.tid,
            time: header.time,
            addresses: record.start..record.end,
            offset: record.file_offset,
            by_exec: header.flags & flag::BY_EXEC != 0,
            path: if is_vdso { "[vdso]".into() } else { path_of(record) },
            stamp: record.stamp,
            inode: if is_vdso { 0 } else { record.inode },
        };
        match self.files.table.find_open(mapping.stamp, mapping.inode) {
            Some(file) => self.map_file(&mapping, file),
            None => {
                _ = self.parking.ask(
                    image,
                    header.time,
                    self.now,
                    Question::File(mapping.into()),
                    &mut self.effects,
                )
            }
        }
    }

    pub(super) fn map_file(&mut self, reported: &FileMapping, file: Arc<MappedFile>) {
        let addresses = &reported.addresses;
        let mapping =
            Mapping { start: addresses.start, end: addresses.end, file: Some((file, reported.offset)) };
        let siblings = if reported.by_exec { mapping.siblings() } else { Vec::new() };
        siblings
            .into_iter()
            .chain([mapping])
            .for_each(|mapping| self.map(reported.image, mapping, reported.time));
    }
}

fn path_of(record: &record::Mapping) -> PathBuf {
    let names = record.path.get(..record.path_len as usize).unwrap_or_default().split(|&byte| byte == 0);
    let root = Path::new(if record.header.flags & flag::CUT == 0 { "/" } else { "…" });
    names
        .rev()
        .filter(|name| !name.is_empty())
        .fold(root.into(), |path, name| path.join(OsStr::from_bytes(name)))
}
