//! The steps of reading a CPython thread's stack, for any version that an [`Interpreter`] describes.

use bytemuck::{Pod, Zeroable};

/// Stands for a field that a version lacks.
pub const ABSENT: u32 = u32::MAX;

/// The most that is loaded of one structure. Every offset into a thread, a frame or an object is below it.
pub const MAX_LOAD: u32 = 1024;

/// The largest object that Python's own allocator serves. Larger ones come from malloc.
pub const MAX_POOLED: u32 = 512;

/// An object with this many references is one of the interpreter's static ones.
const IMMORTAL: u32 = 1 << 29;

/// The memory of the process. Reads are slow, so a structure is loaded once and its fields taken from the copy.
pub trait Objects {
    /// Copies `len` bytes from `address`.
    fn load(&mut self, address: u64, len: u32) -> bool;
    /// Eight bytes of the last copy.
    fn field(&self, offset: u32) -> u64;
    /// Eight bytes of the process's memory. The copy stays.
    fn fetch(&self, address: u64) -> Option<u64>;
    /// Like `load`, for a frame whose callers are likely to lie just below it.
    fn load_stacked(&mut self, address: u64, len: u32) -> bool {
        self.load(address, len)
    }
    /// Sets what a frame needs of `code`, if this walk has met the code object at `address` before.
    fn recall(&self, _address: u64, _code: &mut Code) -> bool {
        false
    }
}

/// How frames say where they are, and where one call of the evaluator ends. The values of [`Interpreter::style`].
pub mod style {
    /// 3.9: each frame has its own call, and counts bytes.
    pub const BYTE_INDEX: u32 = 0;
    /// 3.10: the same, and counts instructions.
    pub const WORD_INDEX: u32 = 1;
    /// 3.11: a frame points at its instruction, and has a flag if it is the first of its call.
    pub const ENTRY_FLAG: u32 = 2;
    /// From 3.12: each call starts with a dummy frame.
    pub const ENTRY_FRAME: u32 = 3;
}

// Values of the `owner` of CPython's `_PyInterpreterFrame`.
const OWNED_BY_GENERATOR: u8 = 1;
const OWNED_BY_EVALUATOR: u8 = 3;

/// One build of CPython. Fields that are named after a structure are offsets into it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[expect(missing_docs, reason = "each is named after the field of CPython's that it locates")]
pub struct Interpreter {
    /// The offset of the evaluator in the file. Its address in a process is that process's *anchor*.
    pub evaluator: u64,
    /// From the anchor to the runtime's pointer to its newest interpreter.
    pub interpreters: u64,
    /// From the anchor to `PyCode_Type`.
    pub code_type: u64,
    pub style: u32,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    pub thread_next: u32,
    pub thread_interpreter: u32,
    pub thread_id: u32,
    pub thread_frame: u32,
    /// In 3.11 and 3.12, `thread_frame` leads to a `_PyCFrame` first.
    pub cframe_frame: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    pub frame_instruction: u32,
    pub frame_is_entry: u32,
    /// Before 3.11, the generator that owns it.
    pub frame_owner: u32,
    /// Up to 3.11, the top of its value stack, which is only stored while the evaluator is not working on it.
    pub frame_stack_top: u32,
    /// Free-threaded 3.14 gives each thread its own copy of the bytecode.
    pub frame_copy_index: u32,
    pub object_type: u32,
    pub code_name: u32,
    pub code_file: u32,
    pub code_lines: u32,
    pub code_first_line: u32,
    pub code_version: u32,
    pub code_first_traceable: u32,
    pub code_copies: u32,
    pub code_instructions: u32,
    /// The length of a str or a bytes. Its hash is the next word.
    pub text_length: u32,
    pub text_state: u32,
    /// The bit of the state at which a str's width starts. Its compact and ASCII bits follow that.
    pub text_width_bit: u32,
    pub ascii_data: u32,
    pub compact_data: u32,
    pub bytes_data: u32,
    /// How much of each structure holds those fields.
    pub thread_len: u32,
    pub frame_len: u32,
    pub code_len: u32,
    pub text_header_len: u32,
}

/// Which interpreter a process has loaded, and where.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Loaded {
    /// The key of its file; 0 if there is none.
    pub file_key: u64,
    /// See [`Interpreter::evaluator`].
    pub anchor: u64,
}

/// The parts of a code object that name a frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Code {
    /// Its own address.
    pub address: u64,
    /// The addresses of its name, its file's name and its line table, by [`part`].
    pub parts: [u64; 3],
    /// The line that its table starts from.
    pub first_line: u32,
    /// A number that no earlier code object of its interpreter had, or 0.
    pub version: u32,
    /// The first instruction at which a frame counts as started.
    pub first_traceable: u64,
    /// The array of each thread's copy of the bytecode.
    pub copies: u64,
    /// Not 0 if no other object can have its address until malloc has been called.
    pub is_lasting: u64,
}

/// Indexes into [`Code::parts`].
pub mod part {
    /// The function's name, a str.
    pub const NAME: u32 = 0;
    /// The file's name, a str.
    pub const FILE: u32 = 1;
    /// The line table, a bytes.
    pub const LINES: u32 = 2;
}

/// Where the contents of a str or a bytes are.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Text {
    /// The address of the first character.
    pub data: u64,
    /// In bytes.
    pub len: u32,
    /// The bytes in each character: 1, 2 or 4.
    pub width: u32,
}

/// How far a walk has come.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Cursor {
    /// The next frame to visit, or 0.
    pub frame: u64,
    /// The last frame's code.
    pub code: Code,
    /// The last frame's offset in its bytecode; negative before the first instruction.
    pub instruction: i32,
    /// Which call of the evaluator, counted from the innermost, runs the last frame.
    pub call: u16,
    /// Like `call`, for the next frame.
    pub next_call: u16,
    /// Not 0 if the next frame is in the same call as the last.
    in_call: u64,
}

impl Cursor {
    /// Starts a new walk. The last code object is forgotten, since it may have been freed by now.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.frame = 0;
        self.code.address = 0;
        self.next_call = 0;
        self.in_call = 0;
    }
}

/// What a frame turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visit {
    /// One that a traceback shows.
    Frame,
    /// A dummy, or one that is still being set up.
    Hidden,
    /// Not a frame.
    Unreadable,
}

impl Interpreter {
    /// The process's anchor, if this mapping of the interpreter's file holds it.
    #[inline(always)]
    pub fn anchor_in(&self, start: u64, end: u64, file_offset: u64) -> Option<u64> {
        let inside = self.evaluator.wrapping_sub(file_offset);
        (inside < end.wrapping_sub(start)).then_some(start.wrapping_add(inside))
    }

    /// The innermost frame of the thread state that is loaded, if it has one and is the given thread's.
    ///
    /// A state with no frame proves nothing: one that is made for a new thread has its creator's id at first, and
    /// one that has been freed keeps its id.
    #[inline(always)]
    pub fn top_frame(&self, thread_pointer: u64, objects: &impl Objects) -> Option<u64> {
        if !crate::arch::is_thread_at(objects.field(self.thread_id), thread_pointer) {
            return None;
        }
        let mut frame = objects.field(self.thread_frame);
        if self.cframe_frame != ABSENT {
            frame = objects.fetch(frame.wrapping_add(self.cframe_frame.into()))?;
        }
        (frame != 0).then_some(frame)
    }

    /// Reads `cursor.frame`, and moves on to its caller.
    #[inline(always)]
    pub fn visit(&self, anchor: u64, cursor: &mut Cursor, objects: &mut impl Objects) -> Visit {
        let loaded = match self.style {
            style::BYTE_INDEX | style::WORD_INDEX => objects.load(cursor.frame, self.frame_len),
            _ => objects.load_stacked(cursor.frame, self.frame_len),
        };
        if !loaded {
            return Visit::Unreadable;
        }
        cursor.frame = objects.field(self.frame_previous);
        cursor.call = cursor.next_call;
        let owner = objects.field(self.frame_owner) as u8;
        if self.style == style::ENTRY_FRAME {
            if owner >= OWNED_BY_EVALUATOR {
                cursor.next_call += 1;
                return Visit::Hidden;
            }
        } else if cursor.in_call != 0 || !self.is_delegating(objects) {
            let ends_call = self.style != style::ENTRY_FLAG || objects.field(self.frame_is_entry) as u8 != 0;
            cursor.next_call += u16::from(ends_call);
            cursor.in_call = u64::from(!ends_call);
        }
        let instruction = objects.field(self.frame_instruction);
        let copy =
            if self.frame_copy_index == ABSENT { 0 } else { objects.field(self.frame_copy_index) as u32 };
        // From 3.14 the low bits are a tag.
        let address = objects.field(self.frame_code) & !3;
        if (address != cursor.code.address || address == 0)
            && !objects.recall(address, &mut cursor.code)
            && !self.read_code(anchor, address, &mut cursor.code, objects)
        {
            return Visit::Unreadable;
        }

        if self.style <= style::WORD_INDEX {
            cursor.instruction = (instruction as i32) << self.style;
            return Visit::Frame;
        }
        let mut bytecode = address.wrapping_add(self.code_instructions.into());
        if copy != 0 {
            // The array starts with its length.
            let Some(own) = objects.fetch(cursor.code.copies.wrapping_add(8 + 8 * u64::from(copy))) else {
                return Visit::Unreadable;
            };
            bytecode = own;
        }
        cursor.instruction = instruction.wrapping_sub(bytecode) as i32;
        let started = cursor.instruction >> 1 >= cursor.code.first_traceable as i32;
        if started || owner == OWNED_BY_GENERATOR { Visit::Frame } else { Visit::Hidden }
    }

    /// Whether the loaded frame is a suspended generator's. `throw` puts those that it passes through on the stack,
    /// and calls no evaluator for them.
    #[inline(always)]
    fn is_delegating(&self, objects: &impl Objects) -> bool {
        let owner = objects.field(self.frame_owner);
        let top = objects.field(self.frame_stack_top);
        match self.style {
            style::BYTE_INDEX => owner != 0 && top != 0,
            style::WORD_INDEX => owner != 0 && top as i32 >= 0,
            _ => owner as u8 == OWNED_BY_GENERATOR && top as i32 >= 0,
        }
    }

    #[inline(always)]
    fn read_code(&self, anchor: u64, address: u64, code: &mut Code, objects: &mut impl Objects) -> bool {
        if !objects.load(address, self.code_len)
            || objects.field(self.object_type) != anchor.wrapping_add(self.code_type)
        {
            return false;
        }
        code.address = address;
        code.parts =
            [objects.field(self.code_name), objects.field(self.code_file), objects.field(self.code_lines)];
        code.first_line = objects.field(self.code_first_line) as u32;
        code.version = if self.code_version == ABSENT { 0 } else { objects.field(self.code_version) as u32 };
        code.first_traceable = objects.field(self.code_first_traceable);
        code.copies = objects.field(self.code_copies);
        code.is_lasting = self.is_lasting(objects);
        true
    }

    /// 1 if the loaded code object is never freed, or has come from malloc. Only 3.11 and 3.12 can tell: before them the
    /// bytecode is apart and the object small, and after them it can come from a mimalloc that has no probes.
    #[inline(always)]
    fn is_lasting(&self, objects: &impl Objects) -> u64 {
        let references = objects.field(0) as u32;
        let size =
            self.code_instructions.wrapping_add((objects.field(self.object_type + 8) as u32).wrapping_mul(2));
        u64::from(self.cframe_frame != ABSENT && (references >= IMMORTAL || size > MAX_POOLED))
    }

    /// Finds the contents of the object at `address`, which is loaded, and is the given [`part`] of a code object.
    #[inline(always)]
    pub fn text(&self, which: u32, address: u64, objects: &impl Objects) -> Option<Text> {
        let mut data = address.wrapping_add(self.bytes_data.into());
        let mut width = 1;
        if which != part::LINES {
            let state = objects.field(self.text_state) >> (self.text_width_bit % 32);
            let compact = state & 8 != 0;
            let ascii = state & 16 != 0;
            data = address
                .wrapping_add(if compact && ascii { self.ascii_data } else { self.compact_data }.into());
            if !compact {
                // An instance of a subclass keeps its characters elsewhere.
                data = objects.fetch(data)?;
            }
            width = state as u32 & 7;
        }
        let characters = objects.field(self.text_length);
        (characters < 1 << 28 && matches!(width, 1 | 2 | 4)).then_some(Text {
            data,
            len: characters as u32 * width,
            width,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANCHOR: u64 = 5000;
    const CODE: u64 = 1000;

    /// Memory as words by address, and the address that is loaded.
    struct Words(Vec<(u64, u64)>, u64);

    impl Objects for Words {
        fn load(&mut self, address: u64, _: u32) -> bool {
            self.1 = address;
            self.fetch(address).is_some()
        }

        fn field(&self, offset: u32) -> u64 {
            self.fetch(self.1 + u64::from(offset)).unwrap_or(0)
        }

        fn fetch(&self, address: u64) -> Option<u64> {
            self.0.iter().find(|(at, _)| *at == address).map(|(_, word)| *word)
        }
    }

    /// Walks frames of (instruction, owner, is entry), and gives each visible one's instruction and call.
    fn walk(style: u32, frames: &[(u64, u64, u64)], code_type: u64) -> Option<Vec<(i32, u16)>> {
        let interpreter = Interpreter {
            style,
            code_type: 7,
            frame_previous: 8,
            frame_instruction: 16,
            frame_owner: 24,
            frame_is_entry: 32,
            frame_stack_top: 40,
            frame_copy_index: ABSENT,
            code_first_traceable: 8,
            code_instructions: 100,
            ..Interpreter::zeroed()
        };
        let mut words = Words(vec![(CODE, code_type), (CODE + 8, 2)], 0);
        for (index, &(instruction, owner, is_entry)) in frames.iter().enumerate() {
            let at = 100 * (index as u64 + 1);
            let previous = if index + 1 < frames.len() { at + 100 } else { 0 };
            words.0.extend([0, 8, 16, 24, 32].map(|offset| at + offset).into_iter().zip([
                CODE | 1,
                previous,
                instruction,
                owner,
                is_entry,
            ]));
        }
        let mut cursor = Cursor { frame: 100, ..Cursor::default() };
        let mut seen = Vec::new();
        while cursor.frame != 0 {
            match interpreter.visit(ANCHOR, &mut cursor, &mut words) {
                Visit::Frame => seen.push((cursor.instruction, cursor.call)),
                Visit::Hidden => {}
                Visit::Unreadable => return None,
            }
        }
        Some(seen)
    }

    #[test]
    fn each_style_pairs_frames_with_their_evaluators() {
        let walk = |style, frames: &[_]| walk(style, frames, ANCHOR + 7).unwrap();
        assert_eq!(walk(style::BYTE_INDEX, &[(6, 0, 0), (u64::MAX, 0, 0)]), [(6, 0), (-1, 1)]);
        assert_eq!(walk(style::WORD_INDEX, &[(6, 0, 0), (7, 0, 0)]), [(12, 0), (14, 1)]);
        assert_eq!(
            walk(style::ENTRY_FLAG, &[(1110, 0, 0), (1112, 0, 1), (1114, 0, 1)]),
            [(10, 0), (12, 0), (14, 1)]
        );
        assert_eq!(
            walk(style::ENTRY_FRAME, &[(0, 3, 0), (1110, 0, 0), (0, 4, 0), (1112, 0, 0)]),
            [(10, 1), (12, 2)]
        );
    }

    #[test]
    fn a_frame_that_has_not_started_is_hidden_unless_a_generator_owns_it() {
        let frames = [(1102, 0, 1), (1098, 1, 1), (1104, 0, 1)];
        assert_eq!(walk(style::ENTRY_FLAG, &frames, ANCHOR + 7).unwrap(), [(-2, 1), (4, 1)]);
    }

    #[test]
    fn only_a_static_or_large_code_object_is_lasting() {
        let is_lasting = |cframe_frame, references, instructions| {
            let layout =
                Interpreter { cframe_frame, object_type: 8, code_instructions: 184, ..Interpreter::zeroed() };
            layout.is_lasting(&Words(vec![(CODE, references), (CODE + 16, instructions)], CODE))
        };
        assert_eq!([is_lasting(8, 2, 164), is_lasting(8, 2, 165), is_lasting(8, 999_999_999, 3)], [0, 1, 1]);
        assert_eq!(is_lasting(ABSENT, 2, 1000), 0);
    }

    #[test]
    fn what_is_not_a_code_object_ends_the_walk() {
        assert_eq!(walk(style::BYTE_INDEX, &[(6, 0, 0)], 1234), None);
    }
}
