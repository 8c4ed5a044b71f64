//! How the canonical frame address, which is the caller's stack pointer, is found. The values of a rule's `base`.

/// It can't be.
pub const UNKNOWN: u8 = 0;
/// There is no caller.
pub const OUTERMOST: u8 = 1;
/// The stack pointer plus the offset.
pub const SP: u8 = 2;
/// The frame pointer's register plus the offset.
pub const BP: u8 = 3;
/// On x86-64, rbx plus the offset.
pub const BX: u8 = 4;
/// On x86-64, the word at rbp plus the offset, in a function that realigns its stack. The caller's rbp is at rbp.
pub const AT_BP: u8 = 5;
/// On x86-64, eight more than the word at rsp plus the offset, as in hand-written cryptography.
pub const AT_SP: u8 = 6;
/// This is the frame that a signal handler returns to: the kernel has saved the registers above the stack pointer.
pub const SIGNAL: u8 = 7;
/// The code has no unwind information, so we have to hope that it keeps a frame pointer.
pub const FRAME_POINTER: u8 = 8;
