//! Stacks: what one is made of, and keeping them as a tree, each once however many processes have it.

mod cut;
mod frame;
mod frames;
mod ids;
mod intern;
mod merge;
mod pages;
mod path;
mod python;
mod received;
mod store;
mod tree;

pub use self::{
    cut::Cut,
    frame::{Frame, Place},
    frames::{Innermost, Stack, StackRef},
    intern::Interned,
    path::{Path, Shared, distinct_frames},
    python::{Function, PythonFrame, PythonStack, PythonText},
};
pub(crate) use self::{
    intern::Interner,
    merge::{Merger, limit_that_halves},
    pages::CopiedPages,
    received::ImageStacks,
    store::{PythonCall, StackStore},
};
