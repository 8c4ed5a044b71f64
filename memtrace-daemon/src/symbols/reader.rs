//! Naming frames from one file's symbols and debug information.
//!
//! What is parsed can take many times the memory of the names. So files are read one at a time, and none stays parsed.

use std::{fs::File, path::PathBuf};

use blazesym::symbolize::{
    CodeInfo, Input, Sym, Symbolizer,
    source::{Elf, Source},
};
use memtrace_core::{file::MappedFile, text};
use memtrace_proto::{Frame, frame::Kind};
use object::Object;

use super::{debug_file, shrink_guard::guarded};
use crate::{
    elf,
    linux::{file::path_of, memory},
};

/// One file's compressed debug information may take this part of `--max-memory` once it is unpacked.
const UNPACKED_SHARE: u64 = 4;

/// What is parsed of it may take this part. After that, parsing starts afresh.
const PARSED_SHARE: u64 = 8;

/// How many addresses are named between looks at the daemon's memory.
const BETWEEN_CHECKS: usize = 32;

/// After this many addresses at which a file has shrunk or made blazesym panic, its others are not tried.
const MAX_FAILURES: usize = 16;

pub struct Settings {
    /// Where to look for debug files, before the usual places.
    pub debug_folders: Vec<PathBuf>,
    pub max_memory: u64,
}

#[derive(Default)]
pub struct Named {
    /// Each offset with its frames, innermost first.
    pub frames: Vec<(u64, Vec<Frame>)>,
    /// Whether the debug information was passed over, because it would not fit in memory.
    pub lack_lines: bool,
}

/// The frame of an offset in a file that can't be read.
pub fn bare_frame(file: &MappedFile, offset: u64) -> Frame {
    Frame {
        kind: Kind::Native.into(),
        module: Some(text::path(&file.path)),
        offset: Some(offset),
        ..Frame::default()
    }
}

/// Names the frames at `offsets` in `binary`, whose `contents` these are. One that can't be read is left out.
pub fn name_all(binary: &MappedFile, contents: &File, offsets: &[u64], settings: &Settings) -> Named {
    let Some(has_dwarf) = elf::with(contents, |elf| Some(elf.section_by_name(".debug_info").is_some()))
    else {
        let frames = offsets.iter().map(|&offset| (offset, vec![bare_frame(binary, offset)]));
        return Named { frames: frames.collect(), lack_lines: false };
    };
    let has_dwarf = has_dwarf && debug_file::is_safe(contents);
    let debug_file =
        if has_dwarf { None } else { debug_file::find(binary, contents, &settings.debug_folders) };
    let dwarf = debug_file.as_ref().or(has_dwarf.then_some(contents));
    let unpacked = dwarf.and_then(debug_file::unpacked_size).unwrap_or(0);
    let mut named = Named { lack_lines: unpacked > settings.max_memory / UNPACKED_SHARE, ..Named::default() };

    let source = |file, debug_syms| Source::Elf(Elf { debug_syms, ..Elf::new(path_of(file)) });
    let best = dwarf.map(|file| source(file, !named.lack_lines));
    let sources = Vec::from_iter(best.into_iter().chain([source(contents, false)]));
    let mut rest = offsets.iter().copied().peekable();
    let mut failures = 0;
    while rest.peek().is_some() && failures < MAX_FAILURES {
        let symbolizer = Symbolizer::builder().enable_auto_reload(false).enable_demangling(false).build();
        let mut ceiling = None;
        for (index, offset) in rest.by_ref().enumerate() {
            let Some(frames) = guarded(|| frames_at(&symbolizer, &sources, binary, offset)) else {
                failures += 1;
                break;
            };
            named.frames.push((offset, frames));
            // The first address takes what all later ones need too, so the count starts after it.
            if let Some(used) = index.is_multiple_of(BETWEEN_CHECKS).then(memory::used)
                && used > *ceiling.get_or_insert(used + settings.max_memory / PARSED_SHARE)
            {
                break;
            }
        }
        drop(symbolizer);
        if memory::used() > settings.max_memory / 2 {
            memory::trim();
        }
    }
    named
}

/// `sources` are best first.
fn frames_at(symbolizer: &Symbolizer, sources: &[Source], binary: &MappedFile, offset: u64) -> Vec<Frame> {
    let Some(address) = binary.info().and_then(|info| info.segments.address_of(offset)) else {
        return vec![bare_frame(binary, offset)];
    };
    let bare = bare_frame(binary, address);
    let find = |source| symbolizer.symbolize_single(source, Input::VirtOffset(address)).ok()?.into_sym();
    let symbol = sources.iter().filter_map(find).find(|symbol| !symbol.name.is_empty());
    let mut frames = symbol.map_or_else(|| vec![bare.clone()], |symbol| expand(&symbol, &bare));
    let internal = is_interpreters(binary, frames.last().and_then(|outermost| outermost.function.as_deref()));
    frames.iter_mut().for_each(|frame| frame.internal = internal);
    frames
}

/// Whether a function is a Python interpreter's own. In a program that has one linked in, only its name can tell.
fn is_interpreters(file: &MappedFile, function: Option<&str>) -> bool {
    let file_name = file.path.file_name().unwrap_or_default().to_string_lossy();
    let version = file_name.trim_start_matches("lib").strip_prefix("python");
    let is_plain = version.is_some_and(|version| version.chars().all(|c| "0123456789.dtso".contains(c)));
    let is_pythons = |name: &str| ["Py", "_Py", "_TAIL_CALL_"].iter().any(|prefix| name.starts_with(prefix));
    file.python_build().is_some() && (is_plain || function.is_some_and(is_pythons))
}

/// blazesym would take a C function called `f` for the mangled name of `float`.
fn demangle(name: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(name)
        && name.starts_with('_')
    {
        return format!("{rust:#}");
    }
    let cpp = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()?.demangle().ok());
    cpp.flatten().unwrap_or_else(|| name.into())
}

fn expand(symbol: &Sym, bare: &Frame) -> Vec<Frame> {
    let frame = |name: &str, code: Option<&CodeInfo>, inlined| Frame {
        function: (!name.is_empty()).then(|| text::name(&demangle(name))),
        file: code.map(|code| text::path(&code.to_path())),
        line: code.and_then(|code| code.line).filter(|&line| line != 0),
        inlined,
        ..bare.clone()
    };
    let inlined = symbol.inlined.iter().rev().map(|inner| frame(&inner.name, inner.code_info.as_ref(), true));
    inlined.chain([frame(&symbol.name, symbol.code_info.as_deref(), false)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demangles_only_what_is_mangled() {
        let names = [
            "f",
            "Si",
            "_Znwm",
            "_ZN4core3ptr13drop_in_place17h0123456789abcdefE",
            "_RNvC4shop4fill",
            "_Zap",
        ];
        let expected =
            ["f", "Si", "operator new(unsigned long)", "core::ptr::drop_in_place", "shop::fill", "_Zap"];
        assert_eq!(names.map(demangle), expected);
    }
}
