//! Why a stack walk stopped. The values of [`Walk::end`](crate::record::Walk::end).

/// It has not, or it never began.
pub const WALKING: u32 = 0;
/// It reached the thread's first frame.
pub const WHOLE: u32 = 1;
/// It has `MAX_FRAMES` frames.
pub const TOO_DEEP: u32 = 2;
/// The last frame's code has no unwind information that we can use.
pub const NO_UNWIND_INFO: u32 = 3;
/// The stack's memory could not be read.
pub const UNREADABLE: u32 = 4;
/// The kernel has not been taught the last frame's rule; for Python, its code could not be sent.
pub const RULE_MISSING: u32 = 5;
