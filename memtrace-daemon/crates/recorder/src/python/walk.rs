//! Taking the running thread's Python stack.

use memtrace_common::{
    MAX_FRAMES, end,
    python::{Cursor, Interpreter, Objects, Visit},
    record::PythonFrame,
};

use super::{
    Api,
    code::{self, InPlace, LongTable},
};
use crate::{ring::Ring, stack::fold, x86_64::thread_pointer};

/// Valid with any contents.
#[repr(C)]
pub struct Walker {
    walks: u64,
    depth: usize,
    /// One of [`end`].
    end: u32,
    long_tables: [LongTable; 64],
    frames: [PythonFrame; MAX_FRAMES],
    /// The parts and the first line of each frame's code.
    codes: [([u64; 3], u32); MAX_FRAMES],
}

impl Walker {
    /// For a process whose interpreter is not known.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.depth = 0;
        self.end = end::WALKING;
    }

    /// Adds the frames to `hash`. `None` if only the kernel can read them safely, since it tolerates freed memory.
    #[inline(never)]
    pub fn walk(&mut self, layout: &Interpreter, anchor: u64, mut hash: u64) -> Option<u64> {
        let api = Api::get()?;
        let mut objects = InPlace::default();
        let mut cursor = Cursor::default();
        self.walks += 1;
        self.depth = 0;
        self.end = end::UNREADABLE;
        if objects.load(api.thread_state(), 0) {
            (!api.is_finalizing()).then_some(())?;
            // With several interpreters, the thread may be running in another one, whose states can go at any moment.
            let newest = objects.fetch(anchor.wrapping_add(layout.interpreters))?;
            (objects.field(layout.thread_interpreter) == newest).then_some(())?;
            cursor.frame = layout.top_frame(thread_pointer(), &objects).unwrap_or(0);
        }
        let mut identified = (0, 0);
        // Each visible frame can come with two hidden ones.
        for _ in 0..if cursor.frame == 0 { 0 } else { 3 * MAX_FRAMES + 2 } {
            self.end = match cursor.frame {
                0 => end::WHOLE,
                _ => match layout.visit(anchor, &mut cursor, &mut objects) {
                    Visit::Hidden => continue,
                    Visit::Unreadable => return None,
                    Visit::Frame if self.depth >= MAX_FRAMES => end::TOO_DEEP,
                    Visit::Frame => {
                        let Cursor { code, instruction, call, .. } = cursor;
                        if identified.0 != code.address {
                            identified = (code.address, code::identify(layout, &code, self.walks, &mut self.long_tables)?);
                        }
                        self.frames[self.depth] = PythonFrame { code: identified.1, instruction, call: call.into() };
                        self.codes[self.depth] = (code.parts, code.first_line);
                        self.depth += 1;
                        hash = fold(hash, identified.1 ^ (u64::from(call) << 32 | u64::from(instruction as u32)));
                        continue;
                    }
                },
            };
            break;
        }
        Some(fold(hash, self.end.into()))
    }

    /// Innermost first.
    pub fn frames(&self) -> &[PythonFrame] {
        &self.frames[..self.depth.min(MAX_FRAMES)]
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
