//! The frames that have been named so far. A file's are kept for as long as any process refers to it.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use hashbrown::HashMap;
use memtrace_core::{FileId, file::MappedFile};
use memtrace_proto::Frame;
use memtrace_symbols::{BuildId, Debuginfod, Fetch, Missing};

use super::reader::{self, Named};
use crate::{
    files::{OpenFile, OpenFiles, build_id},
    linux::{
        memory,
        pool::{self, Group, Item, Subject},
    },
};

/// How long after debuginfod was asked for a file a snapshot still waits for it.
const FETCH_PATIENCE: Duration = Duration::from_secs(10);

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
    /// Why some of them may lack names or lines.
    missing: Option<Missing>,
    /// How far debuginfod had come with what is missing, at the last snapshot.
    fetch: Option<Fetch>,
}

impl FileNames {
    fn weigh(&mut self) {
        self.weight = self.frames.values().flatten().map(weight).sum();
    }
}

fn weight(frame: &Frame) -> usize {
    let texts = [&frame.function, &frame.file, &frame.module, &frame.build_id].into_iter().flatten();
    size_of::<Frame>() + 32 + texts.map(|text| text.len() + 16).sum::<usize>()
}

pub struct Names {
    max_memory: u64,
    open_files: OpenFiles,
    files: HashMap<FileId, FileNames>,
    /// About how much memory they take, for the engine to weigh.
    weight: Arc<AtomicUsize>,
}

impl Names {
    pub fn new(max_memory: u64, open_files: OpenFiles, weight: Arc<AtomicUsize>) -> Self {
        Self { max_memory, open_files, files: HashMap::new(), weight }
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
        let offsets =
            Vec::from_iter(offsets.iter().copied().filter(|&offset| self.get(file.id, offset).is_none()));
        if offsets.is_empty() {
            return;
        }
        let Some(named) = self.name_all(file, Some(open), offsets) else { return };
        let names = self.files.entry(file.id).or_default();
        names.file = Arc::downgrade(file);
        names.weight += named.frames.iter().flat_map(|(_, frames)| frames).map(weight).sum::<usize>();
        names.frames.extend(named.frames);
        if named.missing.is_some() {
            names.missing = named.missing;
            names.fetch = None;
            self.wanted(file).inspect(|(debuginfod, id)| _ = debuginfod.request(id));
        }
    }

    /// With no `open` file, only a debug file can give names.
    fn name_all(
        &self,
        file: &Arc<MappedFile>,
        open: Option<&Arc<OpenFile>>,
        mut offsets: Vec<u64>,
    ) -> Option<Named> {
        // Neighbours share their debug information, which is parsed in pieces.
        offsets.sort_unstable();
        let file = file.clone();
        let own = open.cloned();
        let sources = self.open_files.debug_sources.clone();
        let max_memory = self.max_memory;
        let work = move || {
            sources.search(&file, own.as_deref(), |binary, search| {
                reader::name_all(&file, binary, search, &offsets, max_memory)
            })
        };
        match open {
            Some(open) => open.read(move |_, _| work()).ok(),
            None => pool::call(Subject { group: Group::Daemon, item: Item::Any }, work).ok(),
        }
    }

    pub fn uses_debuginfod(&self) -> bool {
        self.open_files.debug_sources.debuginfod.is_some()
    }

    /// What debuginfod could fetch for a file's frames.
    fn wanted(&self, file: &MappedFile) -> Option<(&Debuginfod, BuildId)> {
        let debuginfod = self.open_files.debug_sources.debuginfod.as_ref()?;
        let id = match self.missing(file.id)? {
            Missing::DebugInfo { .. } | Missing::Mismatched(_) | Missing::Damaged(_) => build_id(file),
            Missing::Supplement(_, id) => id.clone(),
            Missing::SplitFile(_) | Missing::Memory => None,
        };
        Some((debuginfod, id?))
    }

    /// Gives debuginfod a moment with what these files lack.
    pub fn await_fetches<'a>(&self, files: impl Iterator<Item = &'a Arc<MappedFile>>) {
        let wanted = Vec::from_iter(files.filter_map(|file| self.wanted(file)));
        wanted.iter().for_each(|(debuginfod, id)| _ = debuginfod.request(id));
        wanted.iter().for_each(|(debuginfod, id)| debuginfod.wait(id, Some(FETCH_PATIENCE)));
    }

    /// Names a file's frames again if debuginfod has fetched what they lack, even if the file has been closed.
    pub fn add_fetched(&mut self, file: &Arc<MappedFile>) {
        let Some(fetch) = self.wanted(file).map(|(debuginfod, id)| debuginfod.request(&id)) else { return };
        let Some(names) = self.files.get_mut(&file.id) else { return };
        let is_new = fetch == Fetch::Done && names.fetch != Some(Fetch::Done);
        names.fetch = Some(fetch);
        if !is_new {
            return;
        }
        let offsets = Vec::from_iter(names.frames.keys().copied());
        let with_file =
            self.open_files.get(file).and_then(|open| self.name_all(file, Some(&open), offsets.clone()));
        let named = with_file.or_else(|| self.name_all(file, None, offsets));
        let Some((named, names)) = named.zip(self.files.get_mut(&file.id)) else { return };
        let is_named =
            |(_, frames): &(u64, Vec<Frame>)| frames.last().is_some_and(|it| it.function.is_some());
        names.frames.extend(named.frames.into_iter().filter(is_named));
        names.missing = named.missing;
        names.weigh();
    }

    /// The frames at `offset` in a file, innermost first. `None` if the file could not be read.
    pub fn get(&self, file: FileId, offset: u64) -> Option<&[Frame]> {
        self.files.get(&file)?.frames.get(&offset).map(Vec::as_slice)
    }

    pub fn has_read(&self, file: FileId) -> bool {
        self.files.contains_key(&file)
    }

    /// Why some of a file's frames may lack names or lines.
    pub fn missing(&self, file: FileId) -> Option<&Missing> {
        self.files.get(&file)?.missing.as_ref()
    }

    /// How far debuginfod has come with that, if it has been asked.
    pub fn fetch(&self, file: FileId) -> Option<&Fetch> {
        self.files.get(&file)?.fetch.as_ref()
    }

    /// Frees what a snapshot has left behind.
    pub fn shrink(&mut self) {
        if self.sweep() as u64 > self.max_memory / CACHE_SHARE {
            self.files.retain(|_, names| names.are_only_copy);
            self.sweep();
        }
        if memory::used() > self.max_memory / 2 {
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
