//! Following the files that images map: which need probes, and when each can be closed.

use std::sync::Arc;

use memtrace_common::{maps::FileStamp, python::Loaded, record::Paging};

use crate::{
    FileId, SECOND, TreeId,
    effect::{Closing, Effect, Effects, MapUpdate, Need},
    file::{Coverage, Expected, FileInfo, FileTable, FileUsers, MappedFile, Mapping, Part, Python},
    process::{Gap, Image, ObjectAllocator},
    question::{FileMapping, FoundFile, Question},
    text,
    unwind::Unwinder,
};

/// How long a file stays open and probed with no user, since a loop or a build will soon run it again.
const LINGER: u64 = SECOND / 2;

/// The same for a file that has come back after that.
const LINGER_AGAIN: u64 = 2 * SECOND;

#[derive(Default)]
pub struct Files {
    pub table: FileTable,
    pub users: FileUsers,
}

impl Files {
    /// Takes the answer to [`Question::File`].
    pub fn opened(
        &mut self,
        mapping: &FileMapping,
        info: Option<Arc<FileInfo>>,
        now: u64,
    ) -> Arc<MappedFile> {
        let path = mapping.path.clone();
        let file = match info {
            Some(info) => self.table.opened(path, mapping.stamp, info),
            None => self.table.unreadable(path, mapping.stamp, mapping.inode),
        };
        self.users.note_open(&file, now);
        file
    }

    pub fn found(&mut self, FoundFile { path, info }: FoundFile, now: u64) -> Arc<MappedFile> {
        let file = match info {
            Some(info) => self.table.opened(path, info.stamp, info),
            None => self.table.name_only(path),
        };
        self.users.note_open(&file, now);
        file
    }

    /// Keeps a file open for a tree whose processes are expected to map it.
    pub fn expect(
        &mut self,
        tree: TreeId,
        file: &Arc<MappedFile>,
        expected: Expected,
        effects: &mut Effects,
    ) {
        self.users.expect(tree, file, expected);
        if let Some(build) = file.python_build() {
            let interpreter = build.interpreter.into();
            effects.update(MapUpdate::AddInterpreter { file_key: file.stamp.key(), interpreter });
        }
    }

    /// Adds a mapping that an image has had since `time`. Returns what is to be asked if it is of a Python interpreter.
    pub fn map(
        &mut self,
        image: &mut Image,
        mapping: Mapping,
        time: u64,
        effects: &mut Effects,
    ) -> Option<Question> {
        let question = look_for_python(image, &mapping, effects);
        let tree = image.identity.tree;
        let with_heap = image.identity.heap.is_on();
        let file = mapping.file.as_ref().map(|(file, _)| file.clone());
        if let Some(earlier) = image.code.map(mapping, time, |file| self.users.add(tree, file, with_heap)) {
            image.note_late_probes(&earlier);
        }
        if let Some(file) = file.filter(|file| self.needs_probes(tree, file, with_heap)) {
            effects.need(tree, Need::Probe(file));
        }
        question
    }

    fn needs_probes(&self, tree: TreeId, file: &MappedFile, with_heap: bool) -> bool {
        let lacks_probes = |part| {
            file.allocators(part).is_none_or(|found| {
                !found.sites.is_empty() && *self.users.coverage(tree, file.id, part) == Coverage::None
            })
        };
        // A file that switches stacks makes return probes unsafe, so the follower has to replace the tree's.
        file.info().is_some()
            && ((with_heap && file.switches_stacks()) || Part::traced(with_heap).any(lacks_probes))
    }

    pub fn unmap(&mut self, image: &mut Image, record: &Paging) {
        for file in image.code.unmap(record.address..record.address.saturating_add(record.len), record.began)
        {
            self.users.remove(image.identity.tree, file, record.header.time);
        }
    }

    /// Lets go of the files that have had no user for long enough by `time`, and of the idle ones that are `urgent`.
    pub fn close_idle(
        &mut self,
        time: u64,
        urgent: &[FileId],
        unwinder: &mut Unwinder,
        effects: &mut Effects,
    ) {
        let (unused, probed) = self.users.take_idle(|file, since| {
            let linger = if self.table.has_been_reopened(file) { LINGER_AGAIN } else { LINGER };
            since + linger <= time || urgent.contains(&file)
        });
        probed.into_iter().for_each(|(tree, files)| effects.need(tree, Need::Unprobe(files)));
        // The vDSO is a copy of our own, and stays open.
        for unused in unused.into_iter().filter(|it| it.file.stamp != FileStamp::VDSO) {
            unwinder.rules.forget(unused.file.id, effects);
            if self.table.close(unused.file.id) {
                let offsets = unwinder.stacks.offsets_in(unused.file.id);
                effects.push(Effect::Close(Closing {
                    file: unused.file,
                    offsets,
                    with_heap: unused.with_heap,
                }));
            }
        }
    }
}

/// Tells the kernel if a mapping holds the image's Python interpreter, which will start to run within milliseconds.
fn look_for_python(image: &mut Image, mapping: &Mapping, effects: &mut Effects) -> Option<Question> {
    let (file, offset) = mapping.file.as_ref()?;
    // A second interpreter in a process lies idle, since the dynamic linker binds every call to the first.
    if image.code.python.as_ref().is_some_and(|(first, _)| first.id != file.id) {
        return None;
    }
    if let Python::Unreadable(why) = &file.info()?.python {
        image.gaps.add(Gap::PythonUnreadable(text::path(&file.path), why.clone()));
    }
    let build = file.python_build()?;
    let id = image.identity.id;
    let anchor = build.interpreter.anchor_in(mapping.start, mapping.end, *offset)?;
    let loaded = Loaded { file_key: file.stamp.key(), anchor };
    effects.update(MapUpdate::AddInterpreter {
        file_key: loaded.file_key,
        interpreter: build.interpreter.into(),
    });
    effects.update(MapUpdate::SetInterpreter(id, Some(loaded)));
    if image.code.python.replace((file.clone(), loaded)).is_none() {
        effects.need(image.identity.tree, Need::ProbeLibraries(id));
    }
    if build.free_threaded {
        image.identity.objects = Some(ObjectAllocator::FreeThreaded);
        return None;
    }
    // If the process ends before its environment is read, it most likely had its parent's setting, or none.
    image.identity.objects.get_or_insert(ObjectAllocator::Pymalloc);
    Some(Question::PythonMalloc { image: id, pid: image.identity.pid })
}
