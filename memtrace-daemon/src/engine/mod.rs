//! The thread that runs [`memtrace_core`]'s engine: it feeds it records and events, and carries out its effects.
//!
//! It never waits for a file or for a traced process. Such work goes to the [pool](crate::linux::pool), and the result
//! comes back as an event.

mod descriptors;
mod effects;
mod handle;
mod jobs;
mod look_up;
mod losses;
mod questions;
mod replies;
mod thread;

pub use self::{
    descriptors::{ClosingFile, Descriptors},
    effects::{Effector, Listener},
    handle::EngineHandle,
    jobs::Wait,
    look_up::{identity, look_up_all},
    losses::LossWatch,
    thread::{EngineThread, Inbox},
};
