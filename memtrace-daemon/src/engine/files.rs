//! Opening the files that images map, asking for their probes, and letting go of them.

use std::{
    ffi::OsStr,
    fs::Metadata,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use hashbrown::HashMap;
use memtrace_common::{
    maps::FileStamp,
    record::{self, Paging, flag},
};

use super::{Engine, Expected, Need};
use crate::{
    clock,
    process::{
        Coverage, FileId, Generation, HeapMode, ImageId, MappedFile, Mapping, Part, Sighting, Summary,
        TreeId, crowds_its_disk, room_beside,
        running::{self, FoundMapping, Source},
    },
    share,
};

/// What has to be read before it is closed. That is left to the thread that names frames.
pub enum Closing {
    File {
        file: Arc<MappedFile>,
        /// The offsets that need names.
        offsets: Vec<u64>,
        /// Whether the gaps of its users depend on what it holds for the heap.
        with_heap: bool,
        generation: Generation,
    },
    /// That of this image, which has ended.
    PerfMap(Arc<Summary>),
}

/// The files that wait for that thread, oldest first, and when to look at the idle ones again.
#[derive(Default)]
pub struct Closings {
    waiting: Vec<(Arc<MappedFile>, Generation)>,
    next_look: u64,
}

fn if_deleted(file: &MappedFile) -> Option<Metadata> {
    file.descriptor()?.metadata().ok().filter(|it| it.nlink() == 0)
}

impl Engine {
    pub(super) fn map(&mut self, id: ImageId, tree: TreeId, record: &record::Mapping) {
        let header = &record.header;
        let file = match record.stamp {
            FileStamp::VDSO => Some(self.files.vdso()),
            stamp if stamp == FileStamp::default() => None,
            stamp => {
                let path = path_of(record);
                let mut in_its_root = PathBuf::from(format!("/proc/{}/root", header.tid));
                in_its_root.push(path.strip_prefix("/").unwrap_or(&path));
                let link = running::map_file(header.tid, record.start, record.end);
                let seen = Sighting {
                    stamp,
                    inode: record.inode,
                    link,
                    guesses: vec![in_its_root, path.clone()],
                    path,
                };
                Some(
                    self.files
                        .find(seen, |it| share::is_fair_descriptor(it, || self.users.in_tree(tree).count())),
                )
            }
        };
        let file = file.map(|file| (file, record.file_offset));
        let mapping = Mapping { start: record.start, end: record.end, file };
        let siblings = if header.flags & flag::BY_EXEC == 0 { Vec::new() } else { mapping.siblings() };
        siblings.into_iter().chain([mapping]).for_each(|mapping| self.add_mapping(id, mapping, header.time));
    }

    /// Adds the mappings that an image had before the programs were watching.
    pub fn describe(&mut self, id: ImageId, found: Vec<FoundMapping>) {
        for FoundMapping { start, end, offset, source } in found {
            let Some(image) = self.running.get(&id) else { return };
            // What the kernel has told us is newer.
            if image.mappings.overlaps(&Mapping { start, end, file: None }) {
                continue;
            }
            let tree = image.identity.tree;
            let started = image.identity.started;
            let file = self.file_from(tree, source).map(|file| (file, offset));
            self.add_mapping(id, Mapping { start, end, file }, started);
        }
    }

    fn file_from(&mut self, tree: TreeId, source: Source) -> Option<Arc<MappedFile>> {
        let file = match source {
            Source::File(path, handle)
                if share::is_fair_descriptor(&handle, || self.users.in_tree(tree).count()) =>
            {
                self.files.adopt(path, handle)
            }
            Source::File(path, _) | Source::Unreadable(path) => self.files.unreadable(path),
            Source::Vdso => self.files.vdso(),
            Source::Anonymous => return None,
        };
        self.users.note_open(&file, clock::now());
        Some(file)
    }

    /// Adds a mapping that an image has had since `time`.
    fn add_mapping(&mut self, id: ImageId, mapping: Mapping, time: u64) {
        self.look_for_python(id, &mapping);
        let Some(image) = self.running.get_mut(&id) else { return };
        let tree = image.identity.tree;
        let with_heap = image.identity.heap.is_on();
        let file = mapping.file.as_ref().map(|(file, _)| file.clone());
        image.map(mapping, time, |file| self.users.add(tree, file, with_heap));
        let Some(file) = file.filter(|file| file.was_opened) else { return };
        let awaits_probes = |part| match file.allocators(part).get() {
            Some(found) => {
                !found.sites.is_empty() && *self.users.coverage(tree, file.id, part) == Coverage::None
            }
            None => true,
        };
        if (with_heap && file.preempts.get() != Some(&false)) || Part::traced(with_heap).any(awaits_probes) {
            self.ask(tree, Need::Probes(file));
        }
    }

    pub(super) fn unmap(&mut self, id: ImageId, record: &Paging) {
        let Some(image) = self.running.get_mut(&id) else { return };
        for file in image.unmap(record.address..record.address.saturating_add(record.len), record.began) {
            self.users.remove(image.identity.tree, file, record.header.time);
        }
    }

    /// Takes in files that the tree's processes are expected to map, and keeps them open.
    pub fn expect(&mut self, tree: TreeId, sources: Vec<Source>, expected: Expected) -> Vec<Arc<MappedFile>> {
        let files: Vec<_> = sources.into_iter().filter_map(|source| self.file_from(tree, source)).collect();
        for file in &files {
            self.users.expect(tree, file, expected);
            if let Some(build) = file.python_build() {
                self.maps.add_interpreter(file.stamp.key(), build.interpreter);
            }
        }
        files
    }

    /// The same for one image, for as long as it runs.
    pub fn expect_for(&mut self, id: ImageId, sources: Vec<Source>) -> Vec<Arc<MappedFile>> {
        let Some(tree) = self.running.get(&id).map(|image| image.identity.tree) else { return Vec::new() };
        let mut files: Vec<_> =
            sources.into_iter().filter_map(|source| self.file_from(tree, source)).collect();
        files.retain(|file| !self.users.is_expected(tree, file.id));
        files.iter().for_each(|file| drop(self.users.add(tree, file, false)));
        self.running.entry(id).and_modify(|image| image.expects.extend(files.iter().cloned()));
        files
    }

    /// The files that the tree's running processes have mapped, or are expected to.
    pub fn files_in(&self, tree: TreeId) -> Vec<Arc<MappedFile>> {
        self.users.in_tree(tree).cloned().collect()
    }

    /// Notes that a tree has got or lost the probes on a part of a file. A loss must be noted before they go.
    pub fn cover(&mut self, tree: TreeId, file: &Arc<MappedFile>, part: Part, coverage: Coverage) {
        if !self.trees.contains_key(&tree) {
            return;
        }
        self.users.set_coverage(tree, file, part, coverage.clone(), clock::now());
        let is_traced = |heap: HeapMode| part != Part::Heap || heap.is_on();
        for image in
            self.running.values_mut().filter(|it| it.identity.tree == tree && is_traced(it.identity.heap))
        {
            if let Some(used) = image.files.get_mut(&file.id).filter(|used| used.is_loaded()) {
                let known = &mut used.coverage[part as usize];
                // One that has come from another tree has had them there.
                if !matches!((&*known, &coverage), (Coverage::Since(_), Coverage::Since(_))) {
                    *known = coverage.clone();
                }
            }
        }
        if let Coverage::Since(since) = coverage {
            self.ended.cover(tree, file.id, part, since);
        }
    }

    /// See [`FileUsers::give_up`](super::FileUsers::give_up).
    pub fn give_up_probes(&mut self, tree: TreeId, files: Vec<FileId>) -> Vec<FileId> {
        self.users.give_up(tree, files)
    }

    /// Lets go of the files that have no user. One that is in the way, or would be if it were deleted, doesn't wait for another.
    pub(super) fn close_idle_files(&mut self, time: u64) {
        let started = clock::now();
        if started < self.closings.next_look {
            return;
        }
        let is_urgent = |file: &MappedFile| {
            if_deleted(file).is_some() || file.descriptor().is_some_and(|it| crowds_its_disk(&it))
        };
        let (unused, probed) = self.users.take_idle(time, is_urgent);
        probed.into_iter().for_each(|(tree, files)| self.ask(tree, Need::Unprobe(files)));
        // The vDSO is a copy of our own.
        for unused in unused.into_iter().filter(|it| it.file.stamp != FileStamp::VDSO) {
            let file = unused.file;
            let with_heap = unused.with_heap;
            let offsets = self.unwinder.release(file.id);
            let generation = file.generation();
            self.closings.waiting.push((file.clone(), generation));
            self.listener.close(Closing::File { file, offsets, with_heap, generation });
        }
        self.spare_the_disk();
        // However many there are, looking takes a small part of our time.
        self.closings.next_look = started + (clock::now() - started).min(clock::SECOND / 100) * 20;
    }

    /// If deleted files come faster than they are read, and would fill their file system, they are closed unread.
    fn spare_the_disk(&mut self) {
        let waiting = &mut self.closings.waiting;
        waiting.retain(|(file, generation)| file.generation() == *generation && file.descriptor().is_some());
        let mut held = HashMap::<u64, u64>::new();
        for (file, generation) in waiting.iter() {
            let Some(metadata) = if_deleted(file) else { continue };
            let held = held.entry(metadata.dev()).or_default();
            let size = metadata.blocks() * 512;
            let room = file.descriptor().and_then(|it| room_beside(&it));
            if *held > 0 && room.is_some_and(|room| 2 * (*held + size) > room) {
                file.close(*generation);
            } else {
                *held += size;
            }
        }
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
