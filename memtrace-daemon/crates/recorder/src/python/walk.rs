//! Taking the running thread's Python stack.
//!
//! Native code often allocates many times under one line of Python. So the words that a walk depends on are noted, and if
//! they are all unchanged, the next one is spared.

use memtrace_common::{
    MAX_FRAMES, end,
    hash::SEED,
    python::{Code, Cursor, Interpreter, Objects, Visit},
    record::PythonFrame,
};

use super::{
    Api,
    code::{self, InPlace, LongTable},
};
use crate::{arch::thread_pointer, ring::Ring, stack::fold};

const MAX_CHECKS: usize = 1024;

/// The id of a code object that the present walk has met.
#[derive(Clone, Copy)]
struct Met {
    address: u64,
    walk: u64,
    id: u64,
}

/// Valid with any contents.
#[repr(C)]
pub struct Walker {
    walks: u64,
    depth: usize,
    /// One of [`end`].
    end: u32,
    /// The last walk's innermost frame if it can be recognized, or else 0.
    top: u64,
    hash: u64,
    check_count: usize,
    met: [Met; 64],
    long_tables: [LongTable; 64],
    frames: [PythonFrame; MAX_FRAMES],
    /// The parts and the first line of each frame's code.
    codes: [([u64; 3], u32); MAX_FRAMES],
    /// Addresses, and what they held. Each can be read if those before it are unchanged.
    checks: [[u64; 2]; MAX_CHECKS],
}

impl Walker {
    /// For a new thread, and for a process whose interpreter is not known.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.top = 0;
        self.depth = 0;
        self.end = end::WALKING;
    }

    /// Returns a hash of the frames. `None` if only the kernel can read them safely, since it tolerates freed memory.
    #[inline(never)]
    pub fn identify(&mut self, layout: &Interpreter, anchor: u64) -> Option<u64> {
        let api = Api::get()?;
        let mut objects = InPlace::default();
        let mut top = None;
        if objects.load(api.thread_state(), 0) {
            (!api.is_finalizing()).then_some(())?;
            // With several interpreters, the thread may be running in another one, whose states can go at any moment.
            let newest = objects.fetch(anchor.wrapping_add(layout.interpreters))?;
            (objects.field(layout.thread_interpreter) == newest).then_some(())?;
            top = layout.top_frame(thread_pointer(), &objects);
        }
        let Some(top) = top else {
            self.clear();
            self.walks += 1;
            self.end = end::UNREADABLE;
            return Some(SEED);
        };
        // SAFETY: see the field.
        let holds = |&[address, word]: &[u64; 2]| unsafe { (address as *const u64).read_unaligned() } == word;
        if top != self.top || !self.checks.get(..self.check_count)?.iter().all(holds) {
            self.top = 0;
            self.hash = self.walk(layout, anchor, top)?;
            self.top = if self.check_count <= MAX_CHECKS && self.end == end::WHOLE { top } else { 0 };
        }
        Some(self.hash)
    }

    fn walk(&mut self, layout: &Interpreter, anchor: u64, top: u64) -> Option<u64> {
        let mut objects = InPlace::default();
        let mut cursor = Cursor::default();
        let mut hash = SEED;
        cursor.frame = top;
        self.walks += 1;
        self.depth = 0;
        self.check_count = 0;
        self.end = end::TOO_DEEP;
        // Each visible frame can come with two hidden ones.
        for _ in 0..3 * MAX_FRAMES + 2 {
            let frame = cursor.frame;
            if frame == 0 {
                self.end = end::WHOLE;
                break;
            }
            let visit = layout.visit(anchor, &mut cursor, &mut objects);
            (visit != Visit::Unreadable).then_some(())?;
            self.note(frame, [layout.frame_previous, layout.frame_code, layout.frame_instruction]);
            if visit == Visit::Frame {
                if self.depth >= MAX_FRAMES {
                    break;
                }
                let Cursor { code, instruction, call, .. } = cursor;
                let id = self.id_of(layout, &code)?;
                self.frames[self.depth] = PythonFrame { code: id, instruction, call: call.into() };
                self.codes[self.depth] = (code.parts, code.first_line);
                self.depth += 1;
                hash = fold(hash, id ^ (u64::from(call) << 32 | u64::from(instruction as u32)));
            }
        }
        Some(fold(hash, self.end.into()))
    }

    #[inline(always)]
    fn id_of(&mut self, layout: &Interpreter, code: &Code) -> Option<u64> {
        let index = (code.address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize;
        if (self.met[index].address, self.met[index].walk) != (code.address, self.walks) {
            let id = code::identify(layout, code, self.walks, &mut self.long_tables)?;
            self.met[index] = Met { address: code.address, walk: self.walks, id };
            // Another code object can take its place, with its parts at the same addresses. Compiling one calls malloc, and so
            // causes a walk in between; these tell apart the ones that are made in other ways.
            let [name, file, lines] = code.parts;
            self.note(
                code.address,
                [layout.code_name, layout.code_file, layout.code_lines, layout.code_first_line],
            );
            self.note(name, [layout.text_length + 8, layout.ascii_data]);
            self.note(file, [layout.text_length + 8, layout.ascii_data]);
            self.note(lines, [layout.text_length, layout.bytes_data]);
        }
        Some(self.met[index].id)
    }

    /// Makes the walk depend on these fields of an object that it has read.
    #[inline(always)]
    fn note<const N: usize>(&mut self, object: u64, offsets: [u32; N]) {
        for address in offsets.map(|offset| object + u64::from(offset)) {
            // SAFETY: every version has those fields.
            self.checks[self.check_count % MAX_CHECKS] =
                [address, unsafe { (address as *const u64).read_unaligned() }];
            self.check_count += 1;
        }
    }

    /// Innermost first.
    pub fn frames(&self) -> &[PythonFrame] {
        &self.frames[..self.depth.min(MAX_FRAMES)]
    }

    /// A hash of those frames.
    pub fn hash(&self) -> u64 {
        if self.depth == 0 { SEED } else { self.hash }
    }

    pub fn end(&self) -> u32 {
        self.end
    }

    /// Sends the code of one of [`Self::frames`]. `None` if there is no room.
    pub fn send_code(&self, ring: &mut Ring, time: u64, layout: &Interpreter, index: usize) -> Option<()> {
        let (parts, first_line) = *self.codes.get(index)?;
        code::send(ring, time, layout, self.frames.get(index)?.code, parts, first_line)
    }
}
