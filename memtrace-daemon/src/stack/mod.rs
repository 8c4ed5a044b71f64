//! Stacks: finishing the walks that the kernel could not, keeping each stack once, and naming its frames.

mod debug_file;
mod intern;
mod merge;
mod pages;
pub mod python;
mod receive;
mod rules;
mod shrink_guard;
mod symbols;
mod table;
mod x86_64;

use std::hash::{Hash, Hasher};

use memtrace_common::{
    hash::{SEED, mix},
    record::end,
};

pub use self::{
    intern::Interned,
    merge::Merger,
    python::Function,
    receive::{ImageStacks, Unwinder},
    symbols::Symbols,
    table::UnwindTable,
};
use crate::process::FileId;

/// Where a frame's code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// At this offset in a file.
    File(FileId, u64),
    /// At this address, in no file.
    Anonymous(u64),
}

/// A [`Place`] in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame(u64);

impl Frame {
    const TAG_SHIFT: u32 = 62;
    const OFFSET_BITS: u32 = Self::TAG_SHIFT - FileId::BITS;

    pub fn new(place: Place) -> Self {
        Self(match place {
            Place::File(file, offset) => {
                (u64::from(file.0) << Self::OFFSET_BITS) | (offset % (1 << Self::OFFSET_BITS))
            }
            Place::Anonymous(address) => (1 << Self::TAG_SHIFT) | (address % (1 << Self::TAG_SHIFT)),
        })
    }

    pub fn file(self) -> Option<FileId> {
        if let Place::File(file, _) = self.place() { Some(file) } else { None }
    }

    /// In its file, or else its address.
    fn offset(self) -> u64 {
        let (Place::File(_, offset) | Place::Anonymous(offset)) = self.place();
        offset
    }

    pub fn place(self) -> Place {
        match self.0 >> Self::TAG_SHIFT {
            0 => Place::File(FileId((self.0 >> Self::OFFSET_BITS) as u32), self.0 % (1 << Self::OFFSET_BITS)),
            _ => Place::Anonymous(self.0 % (1 << Self::TAG_SHIFT)),
        }
    }
}

/// Why a stack's outer frames are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Cut {
    TooDeep,
    TooLarge,
    NoUnwindInfo,
    Unreadable,
    Behind,
    PythonTooDeep,
    PythonUnreadable,
    PythonUnknown,
    /// It stands for the blocks that PyTorch counts and we never saw.
    Unseen,
    /// It stands for the stacks that were dropped to save memory.
    Shed,
}

impl Cut {
    fn from_end(walk_end: u32) -> Option<Self> {
        match walk_end {
            end::WHOLE => None,
            end::TOO_DEEP => Some(Self::TooDeep),
            end::NO_UNWIND_INFO => Some(Self::NoUnwindInfo),
            end::UNREADABLE => Some(Self::Unreadable),
            _ => Some(Self::Behind),
        }
    }

    pub fn is_native(self) -> bool {
        matches!(self, Self::TooDeep | Self::TooLarge | Self::NoUnwindInfo | Self::Unreadable)
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::TooDeep => "it has more than 256 native frames",
            Self::TooLarge => "its native frames take more than 128 KiB",
            Self::NoUnwindInfo => "the last native frame's code has no unwind information",
            Self::Unreadable => "the stack's memory could not be read",
            Self::Behind => "the daemon was too far behind to take in new code",
            Self::Unseen => "these blocks were allocated before tracing began",
            Self::Shed => "these stacks were dropped to stay within --max-memory",
            Self::PythonTooDeep => "it has more than 256 Python frames",
            Self::PythonUnreadable => "some of its Python frames could not be read",
            Self::PythonUnknown => {
                "it has no Python frames, because the interpreter had only just been loaded"
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PythonFrame {
    pub function: Interned<Function>,
    pub line: Option<u32>,
    /// The index of the native frame that runs it; beyond the last if that one is missing.
    pub inside: u16,
}

/// How many of a stack's innermost frames of each kind. Each is 0 or 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Innermost {
    pub native: u8,
    pub python: u8,
}

/// Both lists are innermost first.
#[derive(Debug, PartialEq, Eq)]
pub struct Stack {
    /// Of the rest, so that a table can grow without reading every stack again.
    hash: u64,
    pub frames: Box<[Frame]>,
    pub python: Box<[PythonFrame]>,
    pub cut: Option<Cut>,
    /// Whether some of it was walked by frame pointers.
    pub guessed: bool,
    /// If it stands for several stacks, which were merged to save memory: where their other frames are left out.
    pub merged: Option<Innermost>,
}

impl Stack {
    fn new(frames: Box<[Frame]>, python: Box<[PythonFrame]>, cut: Option<Cut>, guessed: bool) -> Self {
        let lines =
            python.iter().map(|frame| frame.function.address() ^ u64::from(frame.line.unwrap_or(0)) << 48);
        Self {
            hash: frames.iter().map(|frame| frame.0).chain(lines).fold(SEED, mix),
            frames,
            python,
            cut,
            guessed,
            merged: None,
        }
    }

    /// Whether it has Python frames, and lacks none of their callers.
    pub fn has_whole_python(&self) -> bool {
        !self.python.is_empty() && self.cut.is_none_or(Cut::is_native)
    }

    /// The addresses of its frames that are in no file.
    pub fn anonymous(&self) -> impl Iterator<Item = u64> {
        self.frames
            .iter()
            .filter_map(|frame| if let Place::Anonymous(at) = frame.place() { Some(at) } else { None })
    }

    /// About how much memory it takes, with its entries in the tables.
    fn weight(&self) -> usize {
        size_of_val(&*self.frames) + size_of_val(&*self.python) + 176
    }
}

impl Hash for Stack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

pub type StackRef = Interned<Stack>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_holds_the_largest_of_each_place() {
        let last_file = FileId((1 << FileId::BITS) - 1);
        for place in [
            Place::File(last_file, (64 << 30) - 1),
            Place::File(FileId(0), 0),
            Place::Anonymous((1 << 57) - 1),
        ] {
            assert_eq!(Frame::new(place).place(), place);
        }
    }
}
