//! The code objects of one image, put together from the kernel's pieces.

use std::fmt::Write;

use hashbrown::HashMap;
use memtrace_common::{
    python::part,
    record::{CodePiece, flag},
};

use super::lines;
use crate::{
    stack::intern::{Interned, Interner},
    text,
};

/// A Python function, by name.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// As its code object has it.
    pub name: String,
    /// The path of its source.
    pub file: String,
}

impl Function {
    /// Whether it is one of importlib's, which lie between an `import` and the module's own code.
    pub fn is_import_machinery(&self) -> bool {
        self.file.starts_with("<frozen importlib.")
            || (self.name == "import_module" && self.file.ends_with("/importlib/__init__.py"))
    }
}

struct Code {
    function: Interned<Function>,
    minor: u8,
    first_line: u32,
    lines: Box<[u8]>,
    /// The last offset that was looked up, and its line. Outer frames stay put, and a module's table is long.
    last: Option<(i32, Option<u32>)>,
    /// When it was last sent.
    time: u64,
}

/// The contents of a str or a bytes.
#[derive(Clone, Debug)]
pub struct PythonText {
    /// Its characters, each in `width` bytes, lowest first.
    pub bytes: Vec<u8>,
    /// The bytes in each character.
    pub width: u32,
}

#[derive(Default)]
pub struct Codes {
    by_id: HashMap<u64, Code>,
    /// By thread, the parts of the object that it is sending.
    arriving: HashMap<u32, [Option<PythonText>; 3]>,
}

impl Codes {
    /// Takes a piece of a code object of Python 3.`minor`. `text` is `None` if it could not be read. The object then
    /// stays unknown, and cuts the stacks that it is in.
    pub fn add_piece(
        &mut self,
        piece: &CodePiece,
        text: Option<PythonText>,
        minor: u8,
        functions: &mut Interner<Function>,
    ) -> Option<()> {
        let parts = self.arriving.entry(piece.header.tid).or_default();
        match (parts.get_mut(piece.part as usize)?, text) {
            (Some(so_far), Some(more)) if piece.width != 0 && piece.offset != 0 => {
                so_far.bytes.extend(more.bytes)
            }
            (part, text) => *part = text,
        }
        if piece.part == part::LINES && piece.header.flags & flag::LAST_PIECE != 0 {
            let [name, file, lines] = self.arriving.remove(&piece.header.tid)?;
            let function = functions.intern(Function { name: decode(name?), file: decode(file?) });
            let first_line = piece.first_line;
            let time = piece.header.time;
            self.by_id.insert(
                piece.code,
                Code { function, minor, first_line, lines: lines?.bytes.into(), last: None, time },
            );
        }
        Some(())
    }

    /// The function and line at an offset in a code object's bytecode.
    pub fn locate(&mut self, code: u64, instruction: i32) -> Option<(Interned<Function>, Option<u32>)> {
        let code = self.by_id.get_mut(&code)?;
        code.last.take_if(|(offset, _)| *offset != instruction);
        let find = || (instruction, lines::line_at(code.minor, &code.lines, code.first_line, instruction));
        Some((code.function.clone(), code.last.get_or_insert_with(find).1))
    }

    pub fn end_thread(&mut self, tid: u32) {
        self.arriving.remove(&tid);
    }

    pub fn forget_before(&mut self, time: u64) {
        self.by_id.retain(|_, code| code.time >= time);
    }
}

fn decode(PythonText { bytes, width }: PythonText) -> String {
    let mut decoded = String::new();
    for unit in bytes.chunks_exact(width as usize) {
        let point = unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
        let _ = match char::from_u32(point) {
            Some(character) => decoded.write_char(character),
            // This is how Python keeps the bytes of a path that are not UTF-8.
            None if (0xdc80..=0xdcff).contains(&point) => write!(decoded, "\\x{:02x}", point & 0xff),
            None => decoded.write_char(char::REPLACEMENT_CHARACTER),
        };
    }
    text::name(&decoded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_each_width_and_escaped_bytes() {
        let decode = |(bytes, width)| decode(PythonText { bytes, width });
        assert_eq!(decode((b"caf\xe9".into(), 1)), "café");
        assert_eq!(decode((vec![0x9e, 0x8a, 0xff, 0xdc, 0x00, 0xd8], 2)), "語\\xff\u{fffd}");
        assert_eq!(decode((vec![0x0d, 0xf4, 0x01, 0, b'x', 0, 0, 0], 4)), "🐍x");
    }
}
