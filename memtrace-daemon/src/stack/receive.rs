//! Turning the kernel's walks and copies into stacks.

use std::{sync::Arc, time::Duration};

use hashbrown::{HashMap, HashSet};
use memtrace_common::{
    MAX_FRAMES, MAX_STACK_COPY,
    record::{self, COPIED_STACK, CodePiece, Header, StackPage, Walk, end},
    x86_64::{Rule, base, step},
};

use super::{
    Cut, Frame, Place, PythonFrame, Stack, StackRef,
    intern::Interner,
    pages::Pages,
    python::{Codes, Function},
    rules::{Miss, Rules},
};
use crate::{
    clock,
    kernel::Maps,
    process::{FileId, Identity, Image, Mappings, PerfMap},
};

/// What a thread has sent ahead of a walk.
#[derive(Default)]
struct Parts {
    time: u64,
    pages: Pages,
    python: Vec<record::PythonFrame>,
}

/// The stacks that one image's records can refer to.
#[derive(Default)]
pub struct ImageStacks {
    /// With the time at which each was last sent.
    by_id: HashMap<u64, (StackRef, u64)>,
    /// By thread.
    parts: HashMap<u32, Parts>,
    /// By thread, the stack from its last copy.
    copied: HashMap<u32, StackRef>,
    codes: Codes,
}

impl ImageStacks {
    pub fn get(&self, tid: u32, id: u64) -> Option<&StackRef> {
        if id == COPIED_STACK { self.copied.get(&tid) } else { self.by_id.get(&id).map(|(stack, _)| stack) }
    }

    /// Parts with another time belong to a walk that was never sent.
    fn parts(&mut self, header: &Header) -> &mut Parts {
        let parts = self.parts.entry(header.tid).or_default();
        if parts.time != header.time {
            *parts = Parts { time: header.time, ..Parts::default() };
        }
        parts
    }

    fn take_parts(&mut self, header: &Header) -> Parts {
        self.parts.remove(&header.tid).filter(|parts| parts.time == header.time).unwrap_or_default()
    }

    pub fn add_page(&mut self, page: &StackPage, bytes: &[u8]) {
        self.parts(&page.header).pages.add(page.address, bytes);
    }

    pub fn add_python_frames(&mut self, header: &Header, frames: &[record::PythonFrame]) {
        self.parts(header).python = frames.into();
    }

    pub fn end_thread(&mut self, tid: u32) {
        self.parts.remove(&tid);
        self.copied.remove(&tid);
        self.codes.end_thread(tid);
    }

    /// About how much memory the ids take, without their stacks.
    pub fn weight(&self) -> usize {
        self.by_id.capacity() * 25
    }

    /// The same for their stacks, which can't be dropped while the kernel may use the ids.
    pub fn weight_of_stacks(&self) -> usize {
        self.by_id.values().map(|(stack, _)| stack.weight()).sum()
    }

    /// Drops the ids that were last sent before `time`. The kernel must have been told to send them again.
    pub fn forget_before(&mut self, time: u64) {
        self.by_id.retain(|_, (_, sent)| *sent >= time);
        self.by_id.shrink_to_fit();
        self.codes.forget_before(time);
    }
}

pub struct Unwinder {
    rules: Rules,
    stacks: Interner<Stack>,
    functions: Interner<Function>,
    /// The offsets that stacks have had in each file, which have to be named before it is closed.
    offsets: HashMap<FileId, HashSet<u64>>,
    /// How many ids have been defined.
    pub definitions: u64,
    /// About how much memory the stacks take.
    pub weight: usize,
}

impl Unwinder {
    pub fn new(maps: Arc<Maps>) -> Self {
        Self {
            rules: Rules::new(maps),
            stacks: Interner::default(),
            functions: Interner::default(),
            offsets: HashMap::new(),
            definitions: 0,
            weight: 0,
        }
    }

    pub fn add_code_piece(&mut self, image: &mut Image, piece: &CodePiece, bytes: &[u8]) {
        if let Some(python) = &image.python {
            // An object that can't be read stays unknown, and cuts the stacks that it is in.
            image.stacks.codes.add_piece(piece, bytes, python, &mut self.functions);
        }
    }

    /// Takes in a stack that the kernel has walked as far as it goes.
    pub fn define(&mut self, image: &mut Image, walk: &Walk, addresses: &[u64]) {
        if walk.end == end::RULE_MISSING
            && let Some((file, offset)) = image.mappings.find(walk.registers.pc)
        {
            self.rules.learn(file, offset, miss(walk));
        }
        let python = image.stacks.take_parts(&walk.header).python;
        let stack = self.assemble(image, walk, addresses, Cut::from_end(walk.end), &python);
        image.stacks.by_id.insert(walk.id, (stack, walk.header.time));
        self.definitions += 1;
    }

    /// Finishes a walk from the pages that came before it, and teaches the kernel the rules that it took.
    pub fn finish(&mut self, image: &mut Image, walk: &Walk, addresses: &[u64]) {
        let Parts { mut pages, python, .. } = image.stacks.take_parts(&walk.header);
        let mut walk = *walk;
        let mut addresses = addresses.to_vec();
        let cut = self.unwind(&image.mappings, &mut walk, &mut pages, &mut addresses);
        let stack = self.assemble(image, &walk, &addresses, cut, &python);
        image.stacks.copied.insert(walk.header.tid, stack);
    }

    fn unwind(
        &mut self,
        mappings: &Mappings,
        walk: &mut Walk,
        pages: &mut Pages,
        addresses: &mut Vec<u64>,
    ) -> Option<Cut> {
        let start = walk.registers.sp;
        let mut miss = miss(walk);
        let registers = &mut walk.registers;
        loop {
            let rule = match mappings.find(registers.pc) {
                Some((file, offset)) => self.rules.learn(file, offset, miss.take()),
                None if mappings.is_code(registers.pc) => Rule::new(base::FRAME_POINTER, 0),
                None => return Some(Cut::NoUnwindInfo),
            };
            let end = step(registers, rule, pages);
            walk.hijacks.undo(registers);
            match end {
                end::WALKING if addresses.len() >= MAX_FRAMES => return Some(Cut::TooDeep),
                end::WALKING => addresses.push(registers.pc),
                end::UNREADABLE if pages.missing >= start.saturating_add(MAX_STACK_COPY as u64) => {
                    return Some(Cut::TooLarge);
                }
                end => return Cut::from_end(end),
            }
        }
    }

    /// Each call of the evaluator runs some of the Python frames. They are paired from the innermost outwards,
    /// since either stack may lack its outer end.
    fn assemble(
        &mut self,
        image: &mut Image,
        walk: &Walk,
        mut addresses: &[u64],
        mut native_cut: Option<Cut>,
        python: &[record::PythonFrame],
    ) -> StackRef {
        let guessed = walk.registers.guesses != 0;
        if guessed
            && let Some(cut) = &mut native_cut
            && *cut != Cut::TooDeep
            && *cut != Cut::Behind
        {
            // What was taken for a frame pointer has led nowhere, or to something that is not code.
            *cut = Cut::NoUnwindInfo;
            if let [real @ .., last] = addresses
                && !image.mappings.is_code(*last)
            {
                addresses = real;
            }
        }
        let mut frames = Vec::with_capacity(addresses.len());
        let mut evaluators = Vec::new();
        for &address in addresses {
            let found = image.mappings.find(address);
            if found.is_some_and(|(file, offset)| self.rules.is_evaluator(file, offset)) {
                evaluators.push(frames.len() as u16);
            }
            frames.push(Frame::new(
                found.map_or(Place::Anonymous(address), |(file, at)| Place::File(file.id, at)),
            ));
        }
        let locate = |frame: &record::PythonFrame| {
            let (function, line) = image.stacks.codes.locate(frame.code, frame.instruction)?;
            let inside = evaluators.get(frame.call as usize).copied().unwrap_or(frames.len() as u16);
            Some(PythonFrame { function, line, inside })
        };
        let located: Box<[_]> = python.iter().map_while(locate).collect();
        let python_cut = match walk.python_end {
            _ if located.len() < python.len() => Some(Cut::PythonUnreadable),
            end::WHOLE => None,
            end::TOO_DEEP => Some(Cut::PythonTooDeep),
            end::RULE_MISSING => Some(Cut::Behind),
            // It is not running Python.
            _ if evaluators.is_empty() && python.is_empty() => None,
            end::UNREADABLE => Some(Cut::PythonUnreadable),
            _ => Some(Cut::PythonUnknown),
        };
        let stack = Stack::new(frames.into(), located, python_cut.or(native_cut), guessed);
        if image.perf_map.is_none() && stack.anonymous().next().is_some() {
            let Identity { pid, uid, started, .. } = image.identity;
            let age = Duration::from_nanos(clock::now().saturating_sub(started));
            image.perf_map = Some(PerfMap::locate(pid, uid, age).map(Arc::new));
        }
        self.intern(stack)
    }

    pub fn intern(&mut self, stack: Stack) -> StackRef {
        let before = self.stacks.len();
        let stack = self.stacks.intern(stack);
        if self.stacks.len() > before {
            self.weight += stack.weight();
            for run in stack.frames.chunk_by(|a, b| a.file() == b.file()) {
                if let Some(file) = run[0].file() {
                    self.offsets.entry(file).or_default().extend(run.iter().map(|frame| frame.offset()));
                }
            }
        }
        stack
    }

    /// For a file that is about to be closed: drops its table, and returns the offsets that need names.
    pub fn release(&mut self, file: FileId) -> Vec<u64> {
        self.rules.forget(file);
        self.offsets.get(&file).into_iter().flatten().copied().collect()
    }

    pub fn has_frames(&self, file: FileId) -> bool {
        self.offsets.contains_key(&file)
    }

    pub fn forget_files(&mut self, is_kept: impl Fn(FileId) -> bool) {
        self.offsets.retain(|&file, _| is_kept(file));
    }

    /// What memory is charged to when there is no stack for it.
    pub fn empty_stack(&mut self, why: Cut) -> StackRef {
        self.stacks.intern(Stack::new(Box::default(), Box::default(), Some(why), false))
    }

    pub fn stack_count(&self) -> usize {
        self.stacks.len()
    }

    /// Drops what no process needs any more.
    pub fn sweep(&mut self) {
        self.stacks.sweep();
        self.weight = self.stacks.iter().map(Stack::weight).sum();
        self.functions.sweep();
        self.rules.sweep();
    }
}

/// The walk may also have stopped because the kernel could not look the address up just then.
fn miss(walk: &Walk) -> Option<Miss> {
    (walk.file_key != 0).then_some(Miss { time: walk.header.time, file_key: walk.file_key })
}
