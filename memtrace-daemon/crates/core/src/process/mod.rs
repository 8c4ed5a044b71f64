//! The followed processes: who each is, what it has loaded, its books, and what is missing from them.

mod capture;
mod code;
mod ended;
mod gap;
mod heap;
mod identity;
mod image;
mod missing;
mod outside_heap;
mod python;
mod summary;
mod survey;

pub use self::{
    capture::Capture,
    code::JitCode,
    ended::Folded,
    gap::Gap,
    heap::HeapHistory,
    identity::{End, Identity},
    image::Role,
    outside_heap::OutsideHeap,
    python::ObjectAllocator,
    summary::{DomainTotals, Summary, Totals},
};
pub(crate) use self::{
    code::{Attach, LoadedCode},
    ended::Ended,
    gap::Gaps,
    image::Image,
};
