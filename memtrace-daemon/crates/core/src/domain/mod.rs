//! The kinds of memory that are counted apart, and which of them each call belongs to.
//!
//! `memory` holds all the domains of one image. `cuda`, `torch` and `paging` each turn one kind of record into changes
//! to them.

mod call;
mod cuda;
mod device;
mod kind;
mod memory;
mod paging;
mod rss;
mod summary;
mod torch;

pub(crate) use self::{call::Call, memory::Memory, paging::AddressSpace};
pub use self::{
    kind::Domain,
    rss::{Rss, RssHistory},
    summary::{DomainSummary, OutOfMemory},
};
