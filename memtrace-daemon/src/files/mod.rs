//! The daemon's descriptors of the programs and libraries that traced processes map.
//!
//! The engine decides which files are open, by their [`MappedFile`](memtrace_core::file::MappedFile). Whoever needs to
//! read one gets its [`OpenFile`] from the [`OpenFiles`].

mod container;
mod debug_sources;
mod found;
mod info;
mod open_file;
mod registry;

pub use self::{
    debug_sources::{DebugSources, build_id},
    found::{Found, FoundRange, mapped_by, open_all},
    open_file::{OpenFile, Unreadable},
    registry::OpenFiles,
};
