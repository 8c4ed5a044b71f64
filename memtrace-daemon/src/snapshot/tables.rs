//! Naming a snapshot's stacks and frames.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use hashbrown::{HashMap, HashSet};
use memtrace_proto::{self as proto, frame::Kind};

use crate::{
    memory::DomainSummary,
    process::{FileId, MappedFile, Summary, gap::Gap, text},
    stack::{Frame, Function, Interned, Place, PythonFrame, StackRef, Symbols},
};

/// The lists of frames and stacks, each entered once.
pub struct Tables<'a> {
    symbols: &'a mut Symbols,
    files: HashMap<FileId, &'a Arc<MappedFile>>,
    unreadable: HashSet<FileId>,
    pub frames: Vec<proto::Frame>,
    /// With inlining, one address is several frames.
    frame_indexes: HashMap<Frame, std::ops::Range<u32>>,
    python_indexes: HashMap<(Interned<Function>, Option<u32>), u32>,
    merged_indexes: HashMap<Kind, u32>,
    pub stacks: Vec<proto::Stack>,
    stack_indexes: HashMap<StackRef, u32>,
    /// What the present process's perf map calls its addresses. These frames, and their stacks, are its own.
    jit_names: BTreeMap<u64, Option<String>>,
    jit_stacks: Vec<StackRef>,
}

impl<'a> Tables<'a> {
    pub fn new(symbols: &'a mut Symbols, images: &'a [Arc<Summary>]) -> Self {
        symbols.sweep();
        Self {
            symbols,
            files: images
                .iter()
                .flat_map(|image| &image.files)
                .map(|used| (used.file.id, &used.file))
                .collect(),
            unreadable: HashSet::new(),
            frames: Vec::new(),
            frame_indexes: HashMap::new(),
            python_indexes: HashMap::new(),
            merged_indexes: HashMap::new(),
            stacks: Vec::new(),
            stack_indexes: HashMap::new(),
            jit_names: BTreeMap::new(),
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
        let stacks = image.perf_map.iter().flat_map(|_| &image.domains).flat_map(DomainSummary::stacks);
        self.jit_stacks.extend(stacks.filter(|stack| stack.anonymous().next().is_some()).cloned());
        self.jit_names
            .extend(self.jit_stacks.iter().flat_map(|it| it.anonymous()).map(|address| (address, None)));
        let map = image.perf_map.as_ref()?;
        let why = map.name_all(&mut self.jit_names).err()?;
        self.jit_names.values_mut().for_each(|name| *name = None);
        Some(Gap::PerfMapRefused(map.name.clone(), why))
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
            Place::File(id, offset) if let Some(file) = self.files.get(&id) => {
                let (frames, readable) = self.symbols.name(file, offset);
                self.frames.extend(frames);
                if !readable {
                    self.unreadable.insert(id);
                }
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

    pub fn unreadable_files(&self, image: &Summary) -> Vec<Gap> {
        if self.unreadable.is_empty() {
            return Vec::new();
        }
        let used = image.files_in_stacks();
        // A file that is overwritten is a new one each time.
        let paths: BTreeSet<_> = self.unreadable.intersection(&used).map(|id| &self.files[id].path).collect();
        paths.into_iter().map(|path| Gap::UnreadableFile(text::path(path))).collect()
    }
}
