//! Turning the kernel's walks and copies into stacks.

use std::sync::Arc;

use hashbrown::HashMap;
use memtrace_common::{
    MAX_FRAMES, MAX_STACK_COPY, PAGE_SIZE,
    record::{COPIED_STACK, StackPage, Walk, end},
    x86_64::{Memory, step},
};

use super::{
    Cut, Frame, Place, Stack, StackRef,
    intern::Interner,
    rules::{Miss, Rules},
};
use crate::{kernel::Maps, process::Mappings};

/// The pages of one copy of a stack.
#[derive(Default)]
struct Pages {
    time: u64,
    addresses: Vec<u64>,
    bytes: Vec<u8>,
    /// The last address that was asked for and not there.
    missing: u64,
}

impl Pages {
    fn from(&self, address: u64) -> Option<&[u8]> {
        let in_page = address as usize % PAGE_SIZE;
        let page = self.addresses.iter().position(|&start| start == address - in_page as u64)?;
        Some(&self.bytes[page * PAGE_SIZE + in_page..(page + 1) * PAGE_SIZE])
    }
}

impl Memory for Pages {
    fn word(&mut self, address: u64) -> Option<u64> {
        let word = self.from(address).and_then(<[u8]>::first_chunk).map(|word| u64::from_ne_bytes(*word));
        if word.is_none() {
            self.missing = address;
        }
        word
    }
}

/// The stacks that one image's records can refer to.
#[derive(Default)]
pub struct ImageStacks {
    by_id: HashMap<u64, StackRef>,
    /// By thread.
    pages: HashMap<u32, Pages>,
    /// By thread, the stack from its last copy.
    copied: HashMap<u32, StackRef>,
}

impl ImageStacks {
    pub fn get(&self, tid: u32, id: u64) -> Option<&StackRef> {
        if id == COPIED_STACK { self.copied.get(&tid) } else { self.by_id.get(&id) }
    }

    pub fn add_page(&mut self, page: &StackPage) {
        let pages = self.pages.entry(page.header.tid).or_default();
        if pages.time != page.header.time {
            *pages = Pages { time: page.header.time, ..Pages::default() };
        }
        pages.addresses.push(page.address);
        pages.bytes.extend_from_slice(&page.bytes);
    }

    pub fn end_thread(&mut self, tid: u32) {
        self.pages.remove(&tid);
        self.copied.remove(&tid);
    }
}

pub struct Unwinder {
    rules: Rules,
    interner: Interner,
}

impl Unwinder {
    pub fn new(maps: Arc<Maps>) -> Self {
        Self { rules: Rules::new(maps), interner: Interner::default() }
    }

    /// Takes in a stack that the kernel has walked as far as it goes.
    pub fn define(&mut self, stacks: &mut ImageStacks, mappings: &Mappings, walk: &Walk, addresses: &[u64]) {
        if walk.end == end::RULE_MISSING
            && let Some((file, offset)) = mappings.find(walk.registers.pc)
        {
            self.rules.learn(file, offset, miss(walk));
        }
        stacks.by_id.insert(walk.id, self.intern(mappings, addresses, Cut::from_end(walk.end)));
    }

    /// Finishes a walk from the pages that came before it, and teaches the kernel the rules that it took.
    pub fn finish(&mut self, stacks: &mut ImageStacks, mappings: &Mappings, walk: &Walk, addresses: &[u64]) {
        let pages = stacks.pages.remove(&walk.header.tid).filter(|pages| pages.time == walk.header.time);
        let mut pages = pages.unwrap_or_default();
        let (mut addresses, mut registers, mut miss) = (addresses.to_vec(), walk.registers, miss(walk));
        let cut = loop {
            let Some((file, offset)) = mappings.find(registers.pc) else { break Some(Cut::NoUnwindInfo) };
            let rule = self.rules.learn(file, offset, miss.take());
            match step(&mut registers, rule, &walk.hijacks, &mut pages) {
                end::WALKING if addresses.len() >= MAX_FRAMES => break Some(Cut::TooDeep),
                end::WALKING => addresses.push(registers.pc),
                end::UNREADABLE
                    if pages.missing >= walk.registers.sp.saturating_add(MAX_STACK_COPY as u64) =>
                {
                    break Some(Cut::TooLarge);
                }
                end => break Cut::from_end(end),
            }
        };
        stacks.copied.insert(walk.header.tid, self.intern(mappings, &addresses, cut));
    }

    fn intern(&mut self, mappings: &Mappings, addresses: &[u64], cut: Option<Cut>) -> StackRef {
        let place = |address| mappings.find(address).map(|(file, offset)| Place::File(file.id, offset));
        let frames =
            addresses.iter().map(|&address| Frame::new(place(address).unwrap_or(Place::Anonymous(address))));
        self.interner.intern(Stack { frames: frames.collect(), cut })
    }

    /// What an allocation is charged to if the record of its stack never came.
    pub fn unknown_stack(&mut self) -> StackRef {
        self.interner.intern(Stack { frames: Box::default(), cut: Some(Cut::Behind) })
    }

    pub fn stack_count(&self) -> usize {
        self.interner.len()
    }

    /// Drops what no process needs any more.
    pub fn sweep(&mut self) {
        self.interner.sweep();
        self.rules.sweep();
    }
}

/// The walk may also have stopped because the kernel could not look the address up just then.
fn miss(walk: &Walk) -> Option<Miss> {
    (walk.file_key != 0).then_some(Miss { time: walk.header.time, file_key: walk.file_key })
}
