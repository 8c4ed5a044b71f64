//! Finding out whether a file is a Python interpreter, and which.

use std::{fs::File, ops::Range, sync::OnceLock};

use memtrace_common::{python::Interpreter, x86_64::base};
use object::Object;

use super::layout;
use crate::{
    elf::{self, Elf, Segments, Symbols},
    stack::UnwindTable,
};

const EVALUATOR: &str = "_PyEval_EvalFrameDefault";

/// No build's evaluator is nearly this long.
const MAX_EVALUATOR_LEN: u64 = 1 << 20;

#[derive(Debug)]
pub enum Finding {
    NotPython,
    /// With the reason.
    Unreadable(String),
    Python(Box<Build>),
}

/// One build of CPython.
#[derive(Debug)]
pub struct Build {
    pub interpreter: Interpreter,
    /// As in 3.`minor`.
    pub minor: u8,
    pub free_threaded: bool,
    segments: Segments,
    /// The addresses of the evaluator, as the file counts them.
    evaluator: Range<u64>,
    /// The same with the parts that the compiler has moved out of the way.
    evaluator_parts: OnceLock<Vec<Range<u64>>>,
}

pub fn inspect(file: &File) -> Finding {
    elf::with(file, |elf| Some(inspect_elf(file, elf))).unwrap_or(Finding::NotPython)
}

fn inspect_elf(file: &File, elf: &Elf) -> Finding {
    // A program that embeds Python need not export it. Libraries do, and their full tables can be huge.
    let tables = [Some(Symbols::exported(elf)), elf::is_program(elf).then(|| Symbols::all(elf))];
    let Some(symbols) =
        tables.into_iter().flatten().find(|symbols| symbols.find("Py_InitializeEx").is_some())
    else {
        return match elf.section_by_name(".PyRuntime") {
            Some(_) => Finding::Unreadable("it is linked in with no symbols".into()),
            None => Finding::NotPython,
        };
    };
    let segments = Segments::of(elf);
    let read = |name, len| segments.read(file, symbols.find(name)?.start, len);
    let minor = match read("Py_Version", 4).as_deref() {
        Some(&[_, _, minor, 3]) => minor,
        // Older versions are known by the functions that they added.
        _ if symbols.find("Py_NewRef").is_some() => 10,
        _ if symbols.find("PyFrame_GetBack").is_some() => 9,
        _ => return Finding::Unreadable("it is older than Python 3.9".into()),
    };
    let runtime = read("_PyRuntime", layout::DEBUG_OFFSETS_LEN).unwrap_or_default();
    let Some(layout) = layout::for_version(minor, &runtime) else {
        return Finding::Unreadable(format!(
            "this build of Python 3.{minor} is not one of 3.9 to 3.14 as memtrace knows them"
        ));
    };
    let located = || {
        let evaluator = symbols.find(EVALUATOR)?;
        let from_anchor = |name| Some(symbols.find(name)?.start.wrapping_sub(evaluator.start));
        let interpreter = Interpreter {
            evaluator: segments.offset_of(evaluator.start)?,
            interpreters: from_anchor("_PyRuntime")?.wrapping_add(layout.interpreters),
            code_type: from_anchor("PyCode_Type")?,
            ..layout
        };
        Some((interpreter, evaluator))
    };
    let Some((interpreter, evaluator)) = located() else {
        return Finding::Unreadable("some of its symbols are missing".into());
    };
    let free_threaded = layout::is_free_threaded(&runtime);
    let evaluator_parts = OnceLock::new();
    Finding::Python(Box::new(Build {
        interpreter,
        minor,
        free_threaded,
        segments,
        evaluator,
        evaluator_parts,
    }))
}

impl Build {
    /// Finds the evaluator's cold parts, which have no names in a stripped build. They are what it jumps to with
    /// its frame still on the stack.
    pub(in crate::stack) fn find_evaluator_parts(&self, file: &File, table: &UnwindTable) {
        self.evaluator_parts.get_or_init(|| {
            let mut context = gimli::UnwindContext::new();
            let read = |part: &Range<u64>| {
                self.segments.read(file, part.start, (part.end - part.start).min(MAX_EVALUATOR_LEN))
            };
            table.reach(self.evaluator.clone(), read, |target| {
                let rule =
                    self.segments.offset_of(target).and_then(|offset| table.rule(offset, &mut context));
                rule.is_some_and(|rule| (rule.base, rule.offset) != (base::SP, 8))
            })
        });
    }

    pub(in crate::stack) fn has_evaluator_parts(&self) -> bool {
        self.evaluator_parts.get().is_some()
    }

    /// Whether the instruction at `offset` in the file belongs to the evaluator.
    pub fn is_evaluator(&self, offset: u64) -> bool {
        let parts = self.evaluator_parts.get().map_or(std::slice::from_ref(&self.evaluator), Vec::as_slice);
        self.segments
            .address_of(offset)
            .is_some_and(|address| parts.iter().any(|part| part.contains(&address)))
    }

    /// Up to `len` bytes of the file, as they would be at `address` in a process with this `anchor`.
    pub fn read_static(&self, file: &File, anchor: u64, address: u64, len: u64) -> Option<Vec<u8>> {
        self.segments.read(file, address.wrapping_sub(anchor).wrapping_add(self.evaluator.start), len)
    }
}
