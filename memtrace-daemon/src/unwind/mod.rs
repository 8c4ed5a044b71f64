//! Reading from a file what a walk of the stack needs: its unwind table, and the layout of a Python interpreter.

pub mod python;
mod table;
mod x86_64;

use std::fs::File;

use memtrace_core::{
    file::{FileInfo, Python},
    question::TableRead,
};

pub use self::table::UnwindTable;

/// Answers [`Question::Table`](memtrace_core::question::Question::Table).
pub fn read_table(file: &File, info: &FileInfo) -> TableRead {
    let table = UnwindTable::read(file);
    let evaluator = match (&info.python, &table) {
        (Python::Build(build), Some(table)) => {
            Some(python::evaluator_parts(file, &info.segments, build, table))
        }
        _ => None,
    };
    TableRead { table: table.map(|table| Box::new(table.into_rules()) as _), evaluator }
}
