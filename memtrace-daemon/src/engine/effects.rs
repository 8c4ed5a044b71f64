//! Carrying out the engine's effects. None of them waits for a file or for another thread.

use std::sync::Arc;

use memtrace_core::{
    HeapMode, ImageId, TreeId,
    effect::{Effect, MapUpdate, Notice, Relief, Request},
    event::{Audited, Event},
    heap_mode,
    process::Capture,
};
use memtrace_report::units::bytes;
use tracing::warn;

use super::{ClosingFile, Descriptors, look_up::look_up, questions, replies::Replies};
use crate::{bpf::Maps, files::OpenFiles, linux::memory, symbols::PerfMaps};

/// Takes the effects that are other threads' work. None of its methods may wait.
pub trait Listener: Send {
    fn request(&self, request: Request);
    fn notify(&self, notice: Notice);
    fn incidents(&self, notices: Vec<Notice>, capture: Option<Capture>);
    fn close(&self, file: Arc<ClosingFile>);
}

/// All that effects act on.
pub struct Effector {
    pub maps: Arc<Maps>,
    pub files: OpenFiles,
    pub perf_maps: PerfMaps,
    pub listener: Box<dyn Listener>,
    /// For its warnings.
    pub max_memory: u64,
}

impl Effector {
    /// Returns the effect's result, if that is there at once. Any other goes to `replies`.
    pub(super) fn carry_out(
        &self,
        effect: Effect,
        descriptors: &mut Descriptors,
        replies: &Replies,
    ) -> Option<Event> {
        match effect {
            Effect::Ask(ticket, question) => {
                questions::ask(ticket, question, &self.files, &self.maps, replies)
            }
            Effect::Kernel(update) => self.update(update),
            Effect::Follower(request) => self.listener.request(request),
            Effect::LookUp(wanted) => {
                let replies = replies.clone();
                look_up(&self.maps, wanted, move |found| {
                    found.into_iter().for_each(|it| replies.tell(Event::LookedUp(it)))
                });
            }
            Effect::Audit(images) => return Some(Event::Audited(self.audit(images))),
            // One that has ended in the kernel will be closed by its own records, which may start others first.
            Effect::Evict { image, pid } if self.maps.is_running(pid, image.0) => {
                self.maps.unfollow(&[pid]);
                return Some(Event::Evicted(image));
            }
            Effect::Evict { .. } => {}
            Effect::Close(closing) => {
                descriptors.release(closing).into_iter().for_each(|it| self.listener.close(it))
            }
            Effect::FindPerfMap(code) => self.perf_maps.find(&code),
            Effect::ClosePerfMap(image) => self.perf_maps.close(image),
            Effect::Notify(notice) => self.listener.notify(notice),
            Effect::Incidents(notices, capture) => self.listener.incidents(notices, capture),
            Effect::Warn(relief) => {
                warn!("near --max-memory ({}): {}", bytes(self.max_memory), describe(relief))
            }
            Effect::TrimMemory => memory::trim(),
        }
        None
    }

    fn update(&self, update: MapUpdate) {
        let maps = &self.maps;
        match update {
            MapUpdate::TeachRule { key, rule } => maps.add_rule(key, rule),
            MapUpdate::TeachPage(page) => maps.add_page_rules(&page),
            MapUpdate::ForgetRule { key } => maps.remove_rule(key),
            MapUpdate::AddInterpreter { file_key, interpreter } => {
                maps.add_interpreter(file_key, *interpreter)
            }
            MapUpdate::SetInterpreter(image, loaded) => maps.set_loaded(image.0, loaded),
            MapUpdate::ForgetSamples(image, addresses) => maps.forget_samples(image.0, &addresses),
            MapUpdate::ForgetLosses(image) => maps.forget_losses(image.0),
            MapUpdate::ResendDefinitions => maps.resend_definitions(),
            MapUpdate::TurnHeapOff { image, pid } => {
                // The books lag, so the pid may have gone on to another program. If this fails, the engine drops the records.
                if let Some(process) = maps.process(pid).filter(|process| process.image == image.0) {
                    let _ = maps.reassign(pid, process.tree, heap_mode::encode(HeapMode::Off));
                }
            }
        }
    }

    fn audit(&self, images: Vec<(u32, ImageId)>) -> Audited {
        let gone = images.into_iter().filter(|&(pid, image)| !self.maps.is_running(pid, image.0));
        let followed =
            self.maps.processes().into_iter().map(|(pid, it)| (pid, ImageId(it.image), TreeId(it.tree)));
        Audited { gone: gone.map(|(_, image)| image).collect(), followed: followed.collect() }
    }
}

fn describe(relief: Relief) -> String {
    match relief {
        Relief::ShedIdleStacks => "dropping the stacks that hold nothing".into(),
        Relief::MergeSmallStacks => "merging the smallest stacks into their callers".into(),
        Relief::FoldEndedProcesses => "folding the smallest ended processes into totals".into(),
        Relief::TurnHeapOff { pid } => format!("no longer tracing the heap of process {pid}"),
        Relief::Unfollow { pid } => format!("no longer following process {pid}"),
    }
}
