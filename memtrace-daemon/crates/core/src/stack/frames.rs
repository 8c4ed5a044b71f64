//! A stack: its native and Python frames.

use std::hash::{Hash, Hasher};

use memtrace_common::hash::{SEED, mix};

use super::{Cut, Frame, Function, Interned, Place};

/// A call of a Python function.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PythonFrame {
    /// The function that it runs.
    pub function: Interned<Function>,
    /// `None` if its instruction belongs to no line.
    pub line: Option<u32>,
    /// The index of the native frame that runs it; beyond the last if that one is missing.
    pub inside: u16,
}

/// How many of a stack's innermost frames of each kind. Each is 0 or 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Innermost {
    /// Of its native frames.
    pub native: u8,
    /// Of its Python frames.
    pub python: u8,
}

/// Where a call was made from. Both lists are innermost first.
#[derive(Debug, PartialEq, Eq)]
pub struct Stack {
    /// A hash of the frames, so that a table can grow without reading every stack again.
    pub(super) hash: u64,
    /// The native frames.
    pub frames: Box<[Frame]>,
    /// The Python frames.
    pub python: Box<[PythonFrame]>,
    /// Why its outer frames are missing, if they are.
    pub cut: Option<Cut>,
    /// Whether some of it was walked by frame pointers.
    pub guessed: bool,
    /// If it stands for several stacks, which were merged to save memory: where their other frames are left out.
    pub merged: Option<Innermost>,
}

impl Stack {
    pub(crate) fn new(
        frames: Box<[Frame]>,
        python: Box<[PythonFrame]>,
        cut: Option<Cut>,
        guessed: bool,
    ) -> Self {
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
    pub(crate) fn weight(&self) -> usize {
        size_of_val(&*self.frames) + size_of_val(&*self.python) + 176
    }
}

impl Hash for Stack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// A shared stack. Two are equal only if they are the same stack, so comparing them is cheap.
pub type StackRef = Interned<Stack>;
