//! Naming a snapshot's frames, each once.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use hashbrown::{HashMap, HashSet};
use memtrace_core::{
    FileId,
    file::MappedFile,
    process::{Gap, Summary},
    stack::{Frame, Function, Interned, Place, PythonFrame, distinct_frames},
    text,
};
use memtrace_proto::{self as proto, Packer, frame::Kind};
use memtrace_symbols::Missing;

use crate::symbols::{JitNames, Names, PerfMaps, bare_frame};

/// The offsets of the frames that the images have in each file.
fn offsets_by_file(images: &[Arc<Summary>]) -> HashMap<FileId, Vec<u64>> {
    let mut offsets = HashMap::<_, Vec<_>>::new();
    for frame in distinct_frames(images.iter().flat_map(|image| image.stacks())) {
        if let Place::File(file, offset) = frame.place() {
            offsets.entry(file).or_default().push(offset);
        }
    }
    offsets
}

/// Names the frames of `images`, one file at a time, and returns their files.
fn name_frames<'a>(images: &'a [Arc<Summary>], names: &mut Names) -> HashMap<FileId, &'a Arc<MappedFile>> {
    let files: HashMap<_, _> =
        images.iter().flat_map(|image| &image.files).map(|used| (used.file.id, &used.file)).collect();
    names.sweep();
    for (file, offsets) in offsets_by_file(images) {
        files.get(&file).into_iter().for_each(|file| names.read(file, &offsets));
    }
    files
}

/// Gives debuginfod a moment to fetch what the frames of `images` lack. A snapshot that can't wait does without this.
pub fn await_debug_files(images: &[Arc<Summary>], names: &mut Names) {
    if names.uses_debuginfod() {
        let files = name_frames(images, names);
        names.await_fetches(files.into_values());
    }
}

/// The frames that have been entered.
pub struct Tables<'a> {
    names: &'a Names,
    perf_maps: &'a PerfMaps,
    files: HashMap<FileId, &'a Arc<MappedFile>>,
    /// The files of which some frames have no names, because they could not be read.
    unreadable: HashSet<FileId>,
    /// Takes the snapshot's lists.
    pub packer: Packer,
    /// With inlining, one address is several frames.
    frame_indexes: HashMap<Frame, std::ops::Range<u32>>,
    python_indexes: HashMap<(Interned<Function>, Option<u32>), u32>,
    merged_indexes: HashMap<Kind, u32>,
    /// What the present process's perf map calls its addresses. These frames are its own.
    jit_names: JitNames,
}

impl<'a> Tables<'a> {
    /// Names the frames of `images`.
    pub fn new(names: &'a mut Names, perf_maps: &'a PerfMaps, images: &'a [Arc<Summary>]) -> Self {
        let files = name_frames(images, names);
        files.values().for_each(|file| names.add_fetched(file));
        Self {
            names,
            perf_maps,
            files,
            unreadable: HashSet::new(),
            packer: Packer::default(),
            frame_indexes: HashMap::new(),
            python_indexes: HashMap::new(),
            merged_indexes: HashMap::new(),
            jit_names: JitNames::new(),
        }
    }

    /// Must be called before the stacks of each process.
    pub fn begin(&mut self, image: &Summary) -> Option<Gap> {
        for address in std::mem::take(&mut self.jit_names).into_keys() {
            self.frame_indexes.remove(&Frame::new(Place::Anonymous(address)));
        }
        let code = image.jit.as_ref()?;
        let addresses = image.anonymous_frames();
        self.jit_names.extend(addresses.iter().map(|&address| (address, None)));
        self.perf_maps.name_all(code, addresses).map(|names| self.jit_names.extend(names)).err()
    }

    /// Whether the present process has frames in generated code.
    pub fn has_jit(&self) -> bool {
        !self.jit_names.is_empty()
    }

    /// Stands where frames are left out. Without it, a caller would seem to have made the calls itself. Its kind makes
    /// it show where only Python frames do.
    pub fn merged_frame(&mut self, kind: Kind) -> u32 {
        *self.merged_indexes.entry(kind).or_insert_with(|| {
            let function = Some("[merged calls]".into());
            self.packer.add_frame(proto::Frame { kind: kind.into(), function, ..Default::default() })
        })
    }

    pub fn python_frame(&mut self, PythonFrame { function, line, .. }: &PythonFrame) -> u32 {
        *self.python_indexes.entry((function.clone(), *line)).or_insert_with(|| {
            self.packer.add_frame(proto::Frame {
                kind: Kind::Python.into(),
                function: Some(function.name.clone()),
                file: Some(function.file.clone()),
                line: *line,
                internal: function.is_import_machinery(),
                ..Default::default()
            })
        })
    }

    pub fn names(&self) -> &Names {
        self.names
    }

    /// What a frame of the present process is called, innermost first.
    pub fn named(&self, frame: Frame) -> Cow<'a, [proto::Frame]> {
        match frame.place() {
            Place::File(id, offset) if let Some(frames) = self.names.get(id, offset) => frames.into(),
            Place::File(id, offset) if let Some(file) = self.files.get(&id) => {
                vec![bare_frame(file, offset)].into()
            }
            Place::File(_, offset) | Place::Anonymous(offset) => Cow::Owned(vec![proto::Frame {
                kind: Kind::Native.into(),
                function: self.jit_names.get(&offset).cloned().flatten(),
                offset: Some(offset),
                ..Default::default()
            }]),
        }
    }

    /// Enters those, and returns their indexes.
    pub fn frame(&mut self, frame: Frame) -> std::ops::Range<u32> {
        if let Some(indexes) = self.frame_indexes.get(&frame) {
            return indexes.clone();
        }
        let first = self.packer.frame_count();
        self.named(frame).iter().for_each(|frame| _ = self.packer.add_frame(frame.clone()));
        if let Place::File(id, offset) = frame.place()
            && self.names.get(id, offset).is_none()
        {
            self.unreadable.insert(id);
        }
        self.frame_indexes.entry(frame).or_insert(first..self.packer.frame_count()).clone()
    }

    /// The gaps of an image whose frames lack names or lines. Must be called after its stacks.
    pub fn gaps_in_names(&self, image: &Summary) -> Vec<Gap> {
        let is_unreadable = |id| self.unreadable.contains(&id);
        let lacks_lines = |id| self.names.missing(id) == Some(&Missing::Memory);
        if !image.files.iter().any(|used| is_unreadable(used.file.id) || lacks_lines(used.file.id)) {
            return Vec::new();
        }
        let used = image.files_in_stacks();
        // A file that is overwritten is a new one each time, with the same path.
        let paths = |is_affected: &dyn Fn(FileId) -> bool| {
            let files = used.iter().filter(|&&id| is_affected(id)).filter_map(|id| self.files.get(id));
            BTreeSet::from_iter(files.map(|file| text::path(&file.path))).into_iter()
        };
        paths(&is_unreadable)
            .map(Gap::UnreadableFile)
            .chain(paths(&lacks_lines).map(Gap::DebugInfoTooLarge))
            .collect()
    }
}
