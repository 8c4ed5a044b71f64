//! Reading what the engine needs to know of a file at once.

use std::fs::File;

use memtrace_core::file::FileInfo;

use crate::{
    elf::{self, Class, Elf, Symbols},
    unwind::python,
};

/// All but what tells the file from others.
pub fn read(file: &File) -> FileInfo {
    let of_elf = |elf: &Elf| {
        let segments = elf::segments(elf);
        let python = python::inspect(file, elf, &segments);
        Some(FileInfo { segments, python, switches_stacks: switches_stacks(elf), ..FileInfo::default() })
    };
    FileInfo {
        is_32_bit: elf::class(file) == Some(Class::Bits32),
        build_id: elf::build_id(file),
        ..elf::with(file, of_elf).unwrap_or_default()
    }
}

/// See [`FileInfo::switches_stacks`].
fn switches_stacks(elf: &Elf) -> bool {
    let symbols = Symbols::exported(elf);
    let imports = |names: &[&str]| symbols.imports().any(|name| names.iter().any(|it| it.as_bytes() == name));
    imports(&["swapcontext", "setcontext"]) && imports(&["setitimer", "timer_create", "ualarm"])
}
