//! Finding all the code of the function that evaluates bytecode. Each call of it runs some of a stack's Python frames.

use std::{fs::File, ops::Range};

use memtrace_common::arch::Rule;
use memtrace_core::file::{Evaluator, PythonBuild, Segments};

use crate::{elf, unwind::table::UnwindTable};

/// No build's evaluator is nearly this long.
const MAX_LEN: u64 = 1 << 20;

/// The addresses of the evaluator and of its cold parts, which have no names in a stripped build. They are what it jumps
/// to with its frame still on the stack.
pub fn evaluator_parts(
    file: &File,
    segments: &Segments,
    build: &PythonBuild,
    table: &UnwindTable,
) -> Evaluator {
    if !build.handlers.is_empty() {
        return Evaluator::new(build.handlers.clone());
    }
    let mut context = gimli::UnwindContext::new();
    let read =
        |part: &Range<u64>| elf::read_at(file, segments, part.start, (part.end - part.start).min(MAX_LEN));
    Evaluator::new(table.reach(build.evaluator.clone(), read, |target| {
        let rule = segments.offset_of(target).and_then(|offset| table.rule(offset, &mut context));
        rule.is_some_and(|rule| (rule.base, rule.offset) != (Rule::AT_ENTRY.base, Rule::AT_ENTRY.offset))
    }))
}
