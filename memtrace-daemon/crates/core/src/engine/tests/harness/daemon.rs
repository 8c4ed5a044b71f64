//! Carrying out the engine's effects and answering its questions, as the daemon does.

use std::{collections::BTreeSet, sync::Arc};

use super::{File, Harness};
use crate::{
    ImageId, TreeId,
    effect::{Effect, Happening, LookUp, MapUpdate, Need, Notice, Relief, Request},
    event::{Audited, Event},
    file::{Coverage, MappedFile, Part},
    process::Capture,
    question::{Answer, Question},
    stack::PythonText,
};

/// A [`Request`] in a form that can be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    Probe(TreeId, File),
    Unprobe(TreeId, File),
    ProbeLibraries(ImageId),
    Attach(ImageId),
    Recover(ImageId),
    CloseEvents(ImageId),
    Expel(u32),
    Release(TreeId),
    Consider(u32),
}

/// The engine's effects, by kind.
#[derive(Default)]
pub struct Seen {
    pub questions: Vec<Question>,
    pub updates: Vec<MapUpdate>,
    pub asked: Vec<Asked>,
    pub look_ups: Vec<LookUp>,
    pub audits: usize,
    /// The files that the daemon has open now.
    pub open: BTreeSet<&'static str>,
    /// With the offsets to name, in order.
    pub closed: Vec<(File, Vec<u64>)>,
    pub perf_maps_found: Vec<ImageId>,
    pub perf_maps_closed: Vec<ImageId>,
    pub notices: Vec<(ImageId, Happening)>,
    pub incidents: Vec<(Vec<Notice>, Option<Capture>)>,
    pub warnings: Vec<Relief>,
}

impl Seen {
    /// How often the file's unwind table has been asked for.
    pub fn table_reads(&self, file: File) -> usize {
        let is_it =
            |question: &&Question| matches!(question, Question::Table(it) if it.stamp == file.stamp());
        self.questions.iter().filter(is_it).count()
    }

    /// The keys of the rules that the kernel has been taught, in order.
    pub fn rules_taught(&self) -> Vec<u64> {
        let key = |update: &_| if let MapUpdate::TeachRule { key, .. } = *update { Some(key) } else { None };
        self.updates.iter().filter_map(key).collect()
    }

    /// The keys of the pages of rules that it has been taught, in order.
    pub fn pages_taught(&self) -> Vec<u64> {
        let key = |update: &_| if let MapUpdate::TeachPage(page) = update { Some(page.key) } else { None };
        self.updates.iter().filter_map(key).collect()
    }
}

/// The file that a question is about.
fn subject(question: &Question) -> Option<File> {
    match question {
        Question::File(mapping) => Some(File::named(&mapping.path)),
        Question::Table(file) | Question::Constant(file, _) => Some(File::named(&file.path)),
        Question::PythonMalloc { .. } | Question::Mappings { .. } => None,
    }
}

impl Harness {
    /// Gives the real answer to one of the `unanswered` questions.
    pub fn answer(&mut self, index: usize) {
        let (ticket, question) = self.unanswered.remove(index);
        let answer = self.read(question);
        self.event(Event::Answer(ticket, answer));
    }

    /// Reports that the read for one of them has timed out. Its real answer can still follow.
    pub fn time_out(&mut self, index: usize) {
        let (ticket, question) = self.unanswered[index].clone();
        self.event(Event::Answer(ticket, question.unanswered()));
    }

    /// Lets every stalled read finish.
    pub fn unstall(&mut self) {
        self.stalled.clear();
        self.stalls_everything = false;
        while !self.unanswered.is_empty() {
            self.answer(0);
        }
    }

    /// Inspects a file that the engine has asked to have probed, and gives the tree this coverage of its allocators.
    pub fn probe(&mut self, tree: TreeId, file: File, coverage: Coverage) {
        let file = self.mapped_file(file);
        self.command(|engine| probe(engine, tree, &file, &coverage));
    }

    pub fn mapped_file(&self, file: File) -> Arc<MappedFile> {
        self.probed_files[file.path].clone()
    }

    pub(super) fn settle(&mut self) {
        while self.engine.has_effects() || self.engine.resume() {
            for effect in self.engine.take_effects() {
                self.carry_out(effect);
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Ask(ticket, question) => {
                self.seen.questions.push(question.clone());
                if self.stalls_everything || subject(&question).is_some_and(|it| self.stalled.contains(&it)) {
                    self.unanswered.push((ticket, question));
                } else {
                    let answer = self.read(question);
                    self.engine.handle(Event::Answer(ticket, answer));
                }
            }
            Effect::Kernel(update) => {
                if let MapUpdate::ResendDefinitions = update {
                    self.sent_stacks.clear();
                }
                self.seen.updates.push(update);
            }
            Effect::Follower(Request::For(tree, need)) => self.meet(tree, need),
            Effect::Follower(Request::Consider(pid)) => self.seen.asked.push(Asked::Consider(pid)),
            Effect::LookUp(look_up) => self.seen.look_ups.push(look_up),
            Effect::Audit(images) => {
                self.seen.audits += 1;
                let gone = images.iter().map(|it| it.1).filter(|image| !self.followed.contains_key(image));
                let followed = self.followed.values().map(|it| (it.pid, it.image, it.tree));
                let result = Audited { gone: gone.collect(), followed: followed.collect() };
                self.engine.handle(Event::Audited(result));
            }
            Effect::Evict { image, .. } => {
                if self.followed.remove(&image).is_some() {
                    self.engine.handle(Event::Evicted(image));
                }
            }
            Effect::Close(mut closing) => {
                let file = File::named(&closing.file.path);
                self.seen.open.remove(file.path);
                self.probed_files.remove(file.path);
                closing.offsets.sort_unstable();
                self.seen.closed.push((file, closing.offsets));
            }
            Effect::FindPerfMap(jit) => self.seen.perf_maps_found.push(jit.image),
            Effect::ClosePerfMap(summary) => self.seen.perf_maps_closed.push(summary.identity.id),
            Effect::Notify(notice) => self.seen.notices.push((notice.identity.id, notice.what)),
            Effect::Incidents(notices, capture) => self.seen.incidents.push((notices, capture)),
            Effect::Warn(step) => self.seen.warnings.push(step),
            Effect::Follower(Request::Tick) | Effect::TrimMemory => {}
        }
    }

    fn meet(&mut self, tree: TreeId, need: Need) {
        let asked = match need {
            Need::Probe(mapped) => {
                let file = File::named(&mapped.path);
                if self.probes_in_time {
                    probe(&mut self.engine, tree, &mapped, &Coverage::Since(0));
                }
                self.probed_files.insert(file.path, mapped);
                Asked::Probe(tree, file)
            }
            Need::Unprobe(ids) => {
                let ids = self.engine.give_up_probes(tree, ids);
                let files = self.probed_files.values().filter(|file| ids.contains(&file.id));
                return self
                    .seen
                    .asked
                    .extend(files.map(|file| Asked::Unprobe(tree, File::named(&file.path))));
            }
            Need::ProbeLibraries(image) => Asked::ProbeLibraries(image),
            Need::Attach { image, .. } => Asked::Attach(image),
            Need::Recover { image, .. } => Asked::Recover(image),
            Need::CloseEvents(image) => Asked::CloseEvents(image),
            Need::Expel(pid) => Asked::Expel(pid),
            Need::Release => Asked::Release(tree),
        };
        self.seen.asked.push(asked);
    }

    fn read(&mut self, question: Question) -> Answer {
        match question {
            Question::File(mapping) => {
                let file = File::named(&mapping.path);
                self.seen.open.insert(file.path);
                Answer::File(mapping, Some(file.info()))
            }
            Question::Table(file) => {
                let table = file.info().map(|_| File::named(&file.path).table());
                Answer::Table(file, table)
            }
            Question::Constant(_, constant) => {
                Answer::Constant(constant, Some(PythonText { bytes: b"constant".into(), width: 1 }))
            }
            Question::PythonMalloc { image, .. } => Answer::PythonMalloc(image, Some(b"malloc".into())),
            Question::Mappings { image, .. } => {
                let found = |files: &Vec<File>| files.iter().map(|file| file.found_mapping()).collect();
                Answer::Mappings(image, self.proc_maps.as_ref().map(found))
            }
        }
    }
}

fn probe(engine: &mut super::Engine, tree: TreeId, file: &Arc<MappedFile>, coverage: &Coverage) {
    for part in Part::traced(true) {
        let allocators = File::named(&file.path).allocators(part);
        let needs_probes = !allocators.is_empty();
        engine.handle(Event::Inspected(file.clone(), part, allocators.into()));
        if needs_probes {
            engine.set_coverage(tree, file, part, coverage);
        }
    }
}
