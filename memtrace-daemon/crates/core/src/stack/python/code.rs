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

/// The most bytes in a name or a line table: more than the kernel sends. A longer one counts as unreadable.
const MAX_TEXT: usize = 2 << 20;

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

impl Code {
    /// About how much memory it takes. Other images may share its names.
    fn weight(&self) -> usize {
        2 * size_of::<Self>() + self.lines.len() + self.function.name.len() + self.function.file.len()
    }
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
    arriving: HashMap<u32, Arriving>,
    weight: usize,
}

/// A code object's name, file and line table.
type Arriving = [Option<PythonText>; 3];

fn weight_of(parts: &Arriving) -> usize {
    size_of::<Arriving>() + parts.iter().flatten().map(|part| part.bytes.len()).sum::<usize>()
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
        let mut parts = self.take_arriving(piece.header.tid);
        let part = parts.get_mut(piece.part as usize)?;
        match (&mut *part, text.filter(|text| matches!(text.width, 1 | 2 | 4))) {
            (Some(so_far), Some(more)) if piece.width != 0 && piece.offset != 0 => {
                so_far.bytes.extend(more.bytes)
            }
            // Its start is missing, or it was too long.
            (None, _) if piece.width != 0 && piece.offset != 0 => {}
            (part, text) => *part = text,
        }
        part.take_if(|text| text.bytes.len() > MAX_TEXT);
        if piece.part != part::LINES || piece.header.flags & flag::LAST_PIECE == 0 {
            self.weight += weight_of(&parts);
            self.arriving.insert(piece.header.tid, parts);
            return Some(());
        }
        let [name, file, lines] = parts;
        let function = functions.intern(Function { name: decode(name?), file: decode(file?) });
        let first_line = piece.first_line;
        let time = piece.header.time;
        let code = Code { function, minor, first_line, lines: lines?.bytes.into(), last: None, time };
        self.weight += code.weight();
        self.weight -= self.by_id.insert(piece.code, code).as_ref().map_or(0, Code::weight);
        Some(())
    }

    fn take_arriving(&mut self, tid: u32) -> Arriving {
        self.arriving.remove(&tid).inspect(|parts| self.weight -= weight_of(parts)).unwrap_or_default()
    }

    /// About how much memory they take.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// The function and line at an offset in a code object's bytecode.
    pub fn locate(&mut self, code: u64, instruction: i32) -> Option<(Interned<Function>, Option<u32>)> {
        let code = self.by_id.get_mut(&code)?;
        code.last.take_if(|(offset, _)| *offset != instruction);
        let find = || (instruction, lines::line_at(code.minor, &code.lines, code.first_line, instruction));
        Some((code.function.clone(), code.last.get_or_insert_with(find).1))
    }

    pub fn end_thread(&mut self, tid: u32) {
        self.take_arriving(tid);
    }

    pub fn forget_before(&mut self, time: u64) {
        let old = self.by_id.extract_if(|_, code| code.time < time);
        self.weight -= old.map(|(_, code)| code.weight()).sum::<usize>();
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
