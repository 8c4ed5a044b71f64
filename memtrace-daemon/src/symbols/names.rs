//! The frames that have been named so far. A file's are kept for as long as any process refers to it.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicUsize, Ordering},
};

use hashbrown::HashMap;
use memtrace_core::{FileId, file::MappedFile};
use memtrace_proto::Frame;

use super::reader::{self, Settings};
use crate::{
    files::{OpenFile, OpenFiles},
    linux::memory,
};

/// The part of `--max-memory` beyond which the names that can be read again are dropped after each snapshot.
const CACHE_SHARE: u64 = 16;

#[derive(Default)]
struct FileNames {
    file: Weak<MappedFile>,
    /// By offset in the file, innermost first: more than one where functions were inlined.
    frames: HashMap<u64, Vec<Frame>>,
    /// About how much memory those take.
    weight: usize,
    /// Whether the file has been closed since, so that they could not be read again.
    are_only_copy: bool,
    /// Whether its debug information was passed over, to save memory.
    lack_lines: bool,
}

fn weight(frame: &Frame) -> usize {
    let texts = [&frame.function, &frame.file, &frame.module].into_iter().flatten();
    size_of::<Frame>() + 32 + texts.map(|text| text.len() + 16).sum::<usize>()
}

pub struct Names {
    settings: Arc<Settings>,
    open_files: OpenFiles,
    files: HashMap<FileId, FileNames>,
    /// About how much memory they take, for the engine to weigh.
    weight: Arc<AtomicUsize>,
}

impl Names {
    pub fn new(settings: Settings, open_files: OpenFiles, weight: Arc<AtomicUsize>) -> Self {
        Self { settings: settings.into(), open_files, files: HashMap::new(), weight }
    }

    /// Names the frames at `offsets` that have no names yet, if the file can be read.
    pub fn read(&mut self, file: &Arc<MappedFile>, offsets: &[u64]) {
        if let Some(open) = self.open_files.get(file) {
            self.read_from(file, &open, offsets);
        }
    }

    /// The same for a file that is about to be closed.
    pub fn read_and_keep(&mut self, file: &Arc<MappedFile>, open: &Arc<OpenFile>, offsets: &[u64]) {
        self.read_from(file, open, offsets);
        self.files.entry(file.id).and_modify(|names| names.are_only_copy = true);
        self.sweep();
    }

    fn read_from(&mut self, file: &Arc<MappedFile>, open: &Arc<OpenFile>, offsets: &[u64]) {
        let mut offsets =
            Vec::from_iter(offsets.iter().copied().filter(|&offset| self.get(file.id, offset).is_none()));
        if offsets.is_empty() {
            return;
        }
        // Neighbours share their debug information, which is parsed in pieces.
        offsets.sort_unstable();
        let binary = file.clone();
        let settings = self.settings.clone();
        let Ok(named) =
            open.read(move |contents, _| reader::name_all(&binary, contents, &offsets, &settings))
        else {
            return;
        };
        let names = self.files.entry(file.id).or_default();
        names.file = Arc::downgrade(file);
        names.lack_lines |= named.lack_lines;
        names.weight += named.frames.iter().flat_map(|(_, frames)| frames).map(weight).sum::<usize>();
        names.frames.extend(named.frames);
    }

    /// The frames at `offset` in a file, innermost first. `None` if the file could not be read.
    pub fn get(&self, file: FileId, offset: u64) -> Option<&[Frame]> {
        self.files.get(&file)?.frames.get(&offset).map(Vec::as_slice)
    }

    /// Whether a file's debug information was passed over, because it would not fit in memory.
    pub fn lack_lines(&self, file: FileId) -> bool {
        self.files.get(&file).is_some_and(|names| names.lack_lines)
    }

    /// Frees what a snapshot has left behind.
    pub fn shrink(&mut self) {
        if self.sweep() as u64 > self.settings.max_memory / CACHE_SHARE {
            self.files.retain(|_, names| names.are_only_copy);
            self.sweep();
        }
        if memory::used() > self.settings.max_memory / 2 {
            memory::trim();
        }
    }

    /// Drops the names of files that are no longer kept, and returns the weight of the rest.
    pub fn sweep(&mut self) -> usize {
        self.files.retain(|_, names| names.file.strong_count() > 0);
        let weight = self.files.values().map(|names| names.weight).sum();
        self.weight.store(weight, Ordering::Relaxed);
        weight
    }
}
