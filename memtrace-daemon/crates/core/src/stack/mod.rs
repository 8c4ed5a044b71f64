//! Stacks: what one is made of, and keeping each once however many processes have it.

mod cut;
mod frame;
mod frames;
mod intern;
mod merge;
mod pages;
mod python;
mod received;
mod store;

pub use self::{
    cut::Cut,
    frame::{Frame, Place},
    frames::{Innermost, PythonFrame, Stack, StackRef},
    intern::Interned,
    python::{Function, PythonText},
};
pub(crate) use self::{
    intern::Interner, merge::Merger, pages::CopiedPages, received::ImageStacks, store::StackStore,
};
