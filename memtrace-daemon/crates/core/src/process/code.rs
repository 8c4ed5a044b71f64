//! The code that one image has loaded, and since when the allocators in it have been probed.

use std::{ops::Range, sync::Arc};

use hashbrown::{HashMap, HashSet};
use memtrace_common::python::Loaded;

use super::Gap;
use crate::{
    FileId, ImageId,
    file::{Coverage, MappedFile, Mapping, Mappings, Part, UsedFile},
    text,
};

/// Whether an image had to be given its probes as it ran. A gap for the late attach covers the files that it had
/// by then, so they need none of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attach {
    /// It has had them from its start.
    #[default]
    Inherited,
    /// They are being put on.
    UnderWay,
    /// They were on by this time.
    Done(u64),
}

impl Attach {
    /// The gap, if any, because a part of a file was not probed from the moment that it was loaded.
    pub(super) fn gap_for(self, used: &UsedFile, part: Part) -> Option<Gap> {
        let is_covered = match self {
            Self::Inherited => false,
            Self::UnderWay => true,
            Self::Done(time) => used.mapped <= time,
        };
        let path = || text::path(&used.file.path);
        match &used.coverage[part as usize] {
            Coverage::Failed(why) => Some(Gap::AllocatorNotProbed(path(), why.to_string())),
            _ if is_covered || !used.is_late(part) => None,
            Coverage::Since(_) => Some(Gap::ProbedLate(path())),
            Coverage::None => Some(Gap::NotYetProbed(path())),
        }
    }
}

/// Stands for an image's generated code, which its perf map may name. The daemon keeps those names while this lives.
#[derive(Debug)]
pub struct JitCode {
    /// Whose code it is.
    pub image: ImageId,
    /// The pid, which is in the perf map's name.
    pub pid: u32,
    /// The user who may own the perf map.
    pub uid: Option<u32>,
    /// When the image started. An older perf map is another process's.
    pub started: u64,
}

/// An image's executable mappings, and the files behind them.
#[derive(Default)]
pub struct LoadedCode {
    pub mappings: Mappings,
    /// Every file that it has had mapped.
    files: HashMap<FileId, UsedFile>,
    /// The files that are kept open and probed while it runs, because it may load them.
    pub expected: Vec<Arc<MappedFile>>,
    pub attach: Attach,
    /// Its Python interpreter, and where that is loaded.
    pub python: Option<(Arc<MappedFile>, Loaded)>,
    /// Set once one of its stacks has had code that is in no file.
    pub jit: Option<Arc<JitCode>>,
}

impl LoadedCode {
    /// That of a child which is forked at `time`.
    pub fn forked(&self, time: u64) -> Self {
        let files = self.mappings.files().map(|file| (file.id, UsedFile::new(file.clone(), time))).collect();
        Self { mappings: self.mappings.clone(), files, python: self.python.clone(), ..Self::default() }
    }

    pub fn file(&self, id: FileId) -> Option<&UsedFile> {
        self.files.get(&id)
    }

    /// Every file that it has had mapped.
    pub fn files(&self) -> impl ExactSizeIterator<Item = &UsedFile> + Clone {
        self.files.values()
    }

    /// The file, if it is mapped now.
    pub fn loaded_file(&mut self, id: FileId) -> Option<&mut UsedFile> {
        self.files.get_mut(&id).filter(|used| used.is_loaded())
    }

    /// The files that are mapped now.
    pub fn loaded_files(&mut self) -> impl Iterator<Item = &mut UsedFile> {
        self.files.values_mut().filter(|used| used.is_loaded())
    }

    /// The files that are kept open for it.
    pub fn files_in_use(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.files().filter(|used| used.is_loaded()).map(|used| &used.file).chain(&self.expected)
    }

    /// Adds a mapping. If its file was not loaded, `load` is called, and gives the file's coverage in the tree.
    /// Returns the earlier use of a file that is loaded again.
    pub fn map(
        &mut self,
        mapping: Mapping,
        time: u64,
        load: impl FnOnce(&Arc<MappedFile>) -> [Coverage; 2],
    ) -> Option<UsedFile> {
        let file = mapping.file.as_ref().map(|(file, _)| file.clone());
        self.mappings.insert(mapping);
        let file = file?;
        if let Some(used) = self.loaded_file(file.id) {
            used.last_mapped = Some(time);
            return None;
        }
        self.files.insert(file.id, UsedFile { coverage: load(&file), ..UsedFile::new(file, time) })
    }

    /// Follows an unmapping that `began` at that time, and returns the files that it has unloaded.
    pub fn unmap(&mut self, range: Range<u64>, began: u64) -> Vec<FileId> {
        let was_there =
            |file: &MappedFile| self.files.get(&file.id).is_some_and(|it| it.last_mapped <= Some(began));
        if !self.mappings.remove(range, was_there) {
            return Vec::new();
        }
        let left: HashSet<_> = self.mappings.files().map(|file| file.id).collect();
        let gone = self.loaded_files().filter(|used| !left.contains(&used.file.id));
        gone.map(|used| {
            used.last_mapped = None;
            used.file.id
        })
        .collect()
    }

    /// Forgets the files that it has unloaded, unless they are `needed`. A program can load any number.
    pub fn forget_unloaded(&mut self, needed: impl Fn(&UsedFile) -> bool) {
        self.files.retain(|_, used| used.is_loaded() || needed(used));
    }

    /// The addresses of the variables that may point to PyTorch's allocator for CUDA. A program can have a copy of its
    /// library's.
    pub fn torch_allocators(&self) -> Vec<u64> {
        let address_in = |used: &UsedFile| {
            let address = used.file.allocators(Part::Devices)?.torch_allocator?;
            Some(address.wrapping_add(self.mappings.of_file(used.file.id).find_map(Mapping::shift)?))
        };
        self.files().filter_map(address_in).collect()
    }

    pub fn is_32_bit(&self) -> bool {
        self.files().any(|used| used.file.is_32_bit())
    }
}
