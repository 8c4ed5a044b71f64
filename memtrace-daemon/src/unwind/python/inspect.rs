//! Finding out whether a file is a Python interpreter, and which.

use std::{fs::File, ops::Range};

use memtrace_common::python::Interpreter;
use memtrace_core::file::{Python, PythonBuild, Segments};
use object::Object;

use super::layout;
use crate::elf::{self, Elf, Symbols};

const EVALUATOR: &str = "_PyEval_EvalFrameDefault";
const HANDLER: &[u8] = b"_TAIL_CALL_";

/// Far more than there are instructions.
const MAX_HANDLERS: usize = 4096;

/// `elf` and `segments` are those of `file`.
pub fn inspect(file: &File, elf: &Elf, segments: &Segments) -> Python {
    // A program that embeds Python need not export it. Libraries do, and their full tables can be huge.
    let tables = [Some(Symbols::exported(elf)), elf::is_program(elf).then(|| Symbols::all(elf))];
    let Some(symbols) =
        tables.into_iter().flatten().find(|symbols| symbols.find("Py_InitializeEx").is_some())
    else {
        return match elf.section_by_name(".PyRuntime") {
            Some(_) => Python::Unreadable("it is linked in with no symbols".into()),
            None => Python::No,
        };
    };
    let read = |name, len| elf::read_at(file, segments, symbols.find(name)?.start, len);
    let minor = match read("Py_Version", 4).as_deref() {
        Some(&[_, _, minor, 3]) => minor,
        // Older versions are known by the functions that they added.
        _ if symbols.find("Py_NewRef").is_some() => 10,
        _ if symbols.find("PyFrame_GetBack").is_some() => 9,
        _ => return Python::Unreadable("it is older than Python 3.9".into()),
    };
    let runtime = read("_PyRuntime", layout::DEBUG_OFFSETS_LEN).unwrap_or_default();
    let Some(layout) = layout::for_version(minor, &runtime) else {
        return Python::Unreadable(format!(
            "this build of Python 3.{minor} is not one of 3.9 to 3.15 as memtrace knows them"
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
        return Python::Unreadable("some of its symbols are missing".into());
    };
    let free_threaded = layout::is_free_threaded(&runtime);
    let handlers = if minor >= 14 { handlers(elf) } else { Vec::new() };
    Python::Build(Box::new(PythonBuild { interpreter, minor, free_threaded, evaluator, handlers }))
}

/// See [`PythonBuild::handlers`]. Their cold parts and clones have the same start to their names.
fn handlers(elf: &Elf) -> Vec<Range<u64>> {
    let symbols = Symbols::all(elf);
    let handlers =
        symbols.functions().filter(|(name, addresses)| name.starts_with(HANDLER) && !addresses.is_empty());
    handlers.map(|(_, addresses)| addresses).take(MAX_HANDLERS).collect()
}
