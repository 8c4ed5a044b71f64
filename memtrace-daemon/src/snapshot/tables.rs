//! Naming a snapshot's stacks and frames.

use std::{collections::BTreeSet, sync::Arc};

use hashbrown::{HashMap, HashSet};
use memtrace_core::{
    FileId,
    file::MappedFile,
    process::{Gap, Summary},
    stack::{Frame, Function, Interned, Place, PythonFrame, StackRef},
    text,
};
use memtrace_proto::{self as proto, frame::Kind};

use crate::symbols::{JitNames, Names, PerfMaps, bare_frame};

/// The offsets of the frames that the images have in each file.
fn offsets_by_file(images: &[Arc<Summary>]) -> HashMap<FileId, Vec<u64>> {
    let mut frames = HashSet::new();
    let mut previous: &[Frame] = &[];
    for stack in images.iter().flat_map(|image| image.stacks()) {
        // Neighbours share most of their outer frames, and comparing is much quicker than hashing.
        let shared = stack.frames.iter().rev().zip(previous.iter().rev()).take_while(|(a, b)| a == b).count();
        frames.extend(stack.frames[..stack.frames.len() - shared].iter().copied());
        previous = &stack.frames;
    }
    let mut offsets = HashMap::<_, Vec<_>>::new();
    for frame in frames {
        if let Place::File(file, offset) = frame.place() {
            offsets.entry(file).or_default().push(offset);
        }
    }
    offsets
}

/// The lists of frames and stacks, each entered once.
pub struct Tables<'a> {
    names: &'a Names,
    perf_maps: &'a PerfMaps,
    files: HashMap<FileId, &'a Arc<MappedFile>>,
    /// The files of which some frames have no names, because they could not be read.
    unreadable: HashSet<FileId>,
    pub frames: Vec<proto::Frame>,
    /// With inlining, one address is several frames.
    frame_indexes: HashMap<Frame, std::ops::Range<u32>>,
    python_indexes: HashMap<(Interned<Function>, Option<u32>), u32>,
    merged_indexes: HashMap<Kind, u32>,
    pub stacks: Vec<proto::Stack>,
    stack_indexes: HashMap<StackRef, u32>,
    /// What the present process's perf map calls its addresses. These frames, and their stacks, are its own.
    jit_names: JitNames,
    jit_stacks: Vec<StackRef>,
}

impl<'a> Tables<'a> {
    /// Names the frames of `images`, one file at a time.
    pub fn new(names: &'a mut Names, perf_maps: &'a PerfMaps, images: &'a [Arc<Summary>]) -> Self {
        let files: HashMap<_, _> =
            images.iter().flat_map(|image| &image.files).map(|used| (used.file.id, &used.file)).collect();
        names.sweep();
        for (file, offsets) in offsets_by_file(images) {
            files.get(&file).into_iter().for_each(|file| names.read(file, &offsets));
        }
        Self {
            names,
            perf_maps,
            files,
            unreadable: HashSet::new(),
            frames: Vec::new(),
            frame_indexes: HashMap::new(),
            python_indexes: HashMap::new(),
            merged_indexes: HashMap::new(),
            stacks: Vec::new(),
            stack_indexes: HashMap::new(),
            jit_names: JitNames::new(),
            jit_stacks: Vec::new(),
        }
    }

    /// Must be called before the stacks of each process.
    pub fn begin(&mut self, image: &Summary) -> Option<Gap> {
        for address in std::mem::take(&mut self.jit_names).into_keys() {
            self.frame_indexes.remove(&Frame::new(Place::Anonymous(address)));
        }
        for stack in self.jit_stacks.drain(..) {
            self.stack_indexes.remove(&stack);
        }
        let code = image.jit.as_ref()?;
        self.jit_stacks.extend(image.stacks().filter(|stack| stack.anonymous().next().is_some()).cloned());
        let addresses: BTreeSet<_> = self.jit_stacks.iter().flat_map(|stack| stack.anonymous()).collect();
        self.jit_names.extend(addresses.iter().map(|&address| (address, None)));
        self.perf_maps.name_all(code, addresses).map(|names| self.jit_names.extend(names)).err()
    }

    pub fn stack(&mut self, stack: &StackRef) -> u32 {
        if let Some(&index) = self.stack_indexes.get(stack) {
            return index;
        }
        let index = self.stacks.len() as u32;
        let mut frames = Vec::new();
        let mut python = stack.python.iter().peekable();
        let site = stack.merged.unwrap_or_default();
        if stack.merged.is_some() {
            frames.extend(stack.frames[..site.native.into()].iter().flat_map(|&frame| self.frame(frame)));
            frames.extend(python.by_ref().take(site.python.into()).map(|frame| self.python_frame(frame)));
            frames.push(self.merged_frame(if stack.python.is_empty() { Kind::Native } else { Kind::Python }));
        }
        for (at, &native) in stack.frames.iter().enumerate().skip(site.native.into()) {
            // What is inlined into the evaluator works for the Python frames, so it is further in.
            let mut inlined = self.frame(native);
            let outermost = inlined.next_back();
            frames.extend(inlined);
            while let Some(frame) = python.next_if(|frame| usize::from(frame.inside) <= at) {
                frames.push(self.python_frame(frame));
            }
            frames.extend(outermost);
        }
        frames.extend(python.map(|frame| self.python_frame(frame)));
        self.stacks.push(proto::Stack {
            frames,
            truncation: stack.cut.map_or("", |cut| cut.reason()).into(),
            python_whole: stack.has_whole_python(),
            by_frame_pointers: stack.guessed,
        });
        self.stack_indexes.insert(stack.clone(), index);
        index
    }

    /// Stands where frames are left out. Without it, a caller would seem to have made the calls itself. Its kind makes
    /// it show where only Python frames do.
    fn merged_frame(&mut self, kind: Kind) -> u32 {
        *self.merged_indexes.entry(kind).or_insert_with(|| {
            let function = Some("[merged calls]".into());
            self.frames.push(proto::Frame { kind: kind.into(), function, ..Default::default() });
            self.frames.len() as u32 - 1
        })
    }

    fn python_frame(&mut self, PythonFrame { function, line, .. }: &PythonFrame) -> u32 {
        *self.python_indexes.entry((function.clone(), *line)).or_insert_with(|| {
            self.frames.push(proto::Frame {
                kind: Kind::Python.into(),
                function: Some(function.name.clone()),
                file: Some(function.file.clone()),
                line: *line,
                internal: function.is_import_machinery(),
                ..Default::default()
            });
            self.frames.len() as u32 - 1
        })
    }

    fn frame(&mut self, frame: Frame) -> std::ops::Range<u32> {
        if let Some(indexes) = self.frame_indexes.get(&frame) {
            return indexes.clone();
        }
        let first = self.frames.len() as u32;
        match frame.place() {
            Place::File(id, offset) if let Some(frames) = self.names.get(id, offset) => {
                self.frames.extend_from_slice(frames)
            }
            Place::File(id, offset) if let Some(file) = self.files.get(&id) => {
                self.frames.push(bare_frame(file, offset));
                self.unreadable.insert(id);
            }
            Place::File(_, offset) | Place::Anonymous(offset) => {
                self.frames.push(proto::Frame {
                    kind: Kind::Native.into(),
                    function: self.jit_names.get(&offset).cloned().flatten(),
                    offset: Some(offset),
                    ..Default::default()
                });
            }
        }
        self.frame_indexes.entry(frame).or_insert(first..self.frames.len() as u32).clone()
    }

    /// The gaps of an image whose frames lack names or lines. Must be called after its stacks.
    pub fn gaps_in_names(&self, image: &Summary) -> Vec<Gap> {
        let is_unreadable = |id| self.unreadable.contains(&id);
        let lacks_lines = |id| self.names.lack_lines(id);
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
