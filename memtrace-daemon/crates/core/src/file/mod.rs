//! The programs and libraries that processes map: what is known of each, who uses it, and whether it has probes.

mod coverage;
mod info;
mod mapped;
mod mappings;
mod rule_pages;
mod segments;
mod table;
mod used;
mod users;

pub use self::{
    coverage::{Allocators, Coverage, Part},
    info::{Evaluator, FileInfo, Python, PythonBuild},
    mapped::MappedFile,
    rule_pages::rule_pages,
    segments::{Segment, Segments},
    used::UsedFile,
    users::Expected,
};
pub(crate) use self::{
    mappings::{Mapping, Mappings},
    table::FileTable,
    users::FileUsers,
};
