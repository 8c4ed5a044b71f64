//! Reading from a file what a walk of the stack needs: its unwind table, and the layout of a Python interpreter.

mod debug_frame;
pub mod python;
mod table;

use std::fs::File;

use gimli::UnwindContext;
use memtrace_common::page_rules::PageRules;
use memtrace_core::{
    file::{Evaluator, FileInfo, Python, rule_pages},
    question::TableRead,
};

pub use self::table::UnwindTable;

/// Answers [`Question::Table`](memtrace_core::question::Question::Table).
pub fn read_table(file: &File, info: &FileInfo, debug_frame: impl FnOnce() -> Option<Vec<u8>>) -> TableRead {
    let table = UnwindTable::read_whole(file, debug_frame);
    let evaluator = table.as_ref().and_then(|table| evaluator(file, info, table));
    TableRead { table: table.map(|table| Box::new(table.into_rules()) as _), evaluator }
}

/// The rules of all of a file's code, as the kernel keeps them.
pub fn all_rules(file: &File, info: &FileInfo) -> Vec<PageRules> {
    let Some(table) = UnwindTable::read(file) else { return Vec::new() };
    let parts = evaluator(file, info, &table).unwrap_or_default();
    let is_evaluator =
        |offset| info.segments.address_of(offset).is_some_and(|address| parts.contains(address));
    rule_pages(info.stamp.key(), is_evaluator, table.rules_in(0..u64::MAX, &mut UnwindContext::new()))
}

fn evaluator(file: &File, info: &FileInfo, table: &UnwindTable) -> Option<Evaluator> {
    let Python::Build(build) = &info.python else { return None };
    Some(python::evaluator_parts(file, &info.segments, build, table))
}
