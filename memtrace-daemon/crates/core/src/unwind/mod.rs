//! Turning the kernel's walks and copies into stacks, and teaching it the unwind rules that it lacked.
//!
//! A step that needs something from a file fails with the [`Question`](crate::question::Question) to ask. It has then
//! changed nothing that matters, and is tried again with the same record once there is an answer.

mod locator;
mod rules;
mod unwinder;

pub use self::unwinder::Unwinder;
