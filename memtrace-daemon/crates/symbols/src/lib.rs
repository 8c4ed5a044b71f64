//! Names for addresses in ELF files for x86-64 and aarch64, from wherever toolchains and distributions put them.
//!
//! A [`Resolver`] reads one [`Binary`], and the files that belong to it, which a [`Search`] opens. Each of those is used
//! only if it provably belongs, and one that is damaged never hides the next.
//!
//! The files are mapped. A caller that reads files which others can truncate has to survive SIGBUS.

mod build_id;
mod bytes;
mod debuginfod;
mod demangle;
mod dwarf;
mod elf;
mod missing;
mod resolver;
mod scopes;
mod search;
mod split;
mod store;
mod table;

pub use self::{
    build_id::BuildId,
    debuginfod::{Debuginfod, Fetch, SettingsError},
    dwarf::Call,
    missing::Missing,
    resolver::{Resolver, debug_frame},
    search::{Binary, SYSTEM_FOLDER, Search},
    store::Store,
};
