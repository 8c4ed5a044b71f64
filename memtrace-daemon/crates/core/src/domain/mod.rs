//! The kinds of memory that are counted apart, and which of them each call belongs to.
//!
//! `memory` holds all the domains of one image. `cuda`, `torch` and `paging` each turn one kind of record into changes
//! to them.

mod call;
mod contexts;
mod cuda;
mod device;
mod driver;
mod gpus;
mod handles;
mod kind;
mod memory;
mod paging;
mod rss;
mod summary;
mod torch;

pub(crate) use self::{
    call::{Call, Caller},
    memory::Memory,
    paging::AddressSpace,
};
pub use self::{
    driver::Uuid,
    gpus::Gpu,
    kind::Domain,
    rss::{Rss, RssHistory},
    summary::{DomainSummary, OutOfMemory},
    torch::TorchTotals,
};
