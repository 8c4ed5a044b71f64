//! The reasons why a stack can be incomplete.

use memtrace_common::record::end;

/// Why a stack's outer frames are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Cut {
    /// It has more native frames than a stack holds.
    TooDeep,
    /// Its native frames reach beyond what the kernel copies.
    TooLarge,
    /// No rule leads on from its last native frame.
    NoUnwindInfo,
    /// The stack's memory could not be read.
    Unreadable,
    /// The kernel had no room to send a copy of it, or its definition.
    Behind,
    /// It has more Python frames than a stack holds.
    PythonTooDeep,
    /// One of its Python frames or code objects could not be read.
    PythonUnreadable,
    /// It runs Python, but the kernel did not know the interpreter yet.
    PythonUnknown,
    /// It stands for the blocks that PyTorch counts and we never saw.
    Unseen,
    /// It stands for the stacks that were dropped to save memory.
    Shed,
}

impl Cut {
    /// From the value of [`end`] with which a walk has stopped.
    pub(crate) fn from_end(walk_end: u32) -> Option<Self> {
        match walk_end {
            end::WHOLE => None,
            end::TOO_DEEP => Some(Self::TooDeep),
            end::NO_UNWIND_INFO => Some(Self::NoUnwindInfo),
            end::UNREADABLE => Some(Self::Unreadable),
            _ => Some(Self::Behind),
        }
    }

    pub(crate) fn is_native(self) -> bool {
        matches!(self, Self::TooDeep | Self::TooLarge | Self::NoUnwindInfo | Self::Unreadable)
    }

    /// In words for the user.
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
