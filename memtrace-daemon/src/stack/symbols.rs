//! Giving frames their names, when a snapshot is asked for.

use std::{
    fs::File,
    os::fd::AsRawFd,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::{Arc, Weak},
};

use blazesym::symbolize::{
    CodeInfo, Input, Sym, Symbolizer,
    source::{Elf, Source},
};
use hashbrown::HashMap;
use memtrace_proto::{Frame, frame::Kind};
use object::Object;

use super::debug_file;
use crate::{
    elf::{self, Segments},
    process::{FileId, MappedFile, text},
};

/// A file's parsed symbols. Each has its own symbolizer, so that closing the file frees them.
struct Reader {
    symbolizer: Symbolizer,
    segments: Segments,
    /// Best first.
    sources: Vec<Source<'static>>,
    /// Keeps its source's path valid.
    _debug_file: Option<File>,
}

impl Reader {
    fn open(binary: &MappedFile, contents: &File, debug_folders: &[PathBuf]) -> Option<Self> {
        let (segments, has_dwarf) = elf::with(contents, |elf| {
            Some((Segments::of(elf), elf.section_by_name(".debug_info").is_some()))
        })?;
        let debug_file = if has_dwarf { None } else { debug_file::find(binary, contents, debug_folders) };
        let source = |file: &File, debug_syms| {
            Source::Elf(Elf { debug_syms, ..Elf::new(format!("/proc/self/fd/{}", file.as_raw_fd())) })
        };
        let dwarf = debug_file.as_ref().or(has_dwarf.then_some(contents));
        let sources =
            dwarf.map(|file| source(file, true)).into_iter().chain([source(contents, false)]).collect();
        let symbolizer = Symbolizer::builder().enable_auto_reload(false).build();
        Some(Self { symbolizer, segments, sources, _debug_file: debug_file })
    }

    fn symbol(&self, address: u64) -> Option<Sym<'_>> {
        let find =
            |source| self.symbolizer.symbolize_single(source, Input::VirtOffset(address)).ok()?.into_sym();
        // The file is the traced process's to shape, and a panic over it must not cost the snapshot.
        let found =
            self.sources.iter().filter_map(|source| catch_unwind(AssertUnwindSafe(|| find(source))).ok()?);
        found.into_iter().find(|symbol| !symbol.name.is_empty())
    }
}

#[derive(Default)]
struct FileSymbols {
    file: Weak<MappedFile>,
    reader: Option<Reader>,
    /// By offset in the file.
    named: HashMap<u64, Vec<Frame>>,
}

pub struct Symbols {
    debug_folders: Vec<PathBuf>,
    files: HashMap<FileId, FileSymbols>,
}

impl Symbols {
    pub fn new(debug_folders: Vec<PathBuf>) -> Self {
        Self { debug_folders, files: HashMap::new() }
    }

    /// The frames at `offset` in `file`, innermost first: more than one where functions were inlined. The flag
    /// is false if the file could not be read.
    pub fn name(&mut self, file: &Arc<MappedFile>, offset: u64) -> (Vec<Frame>, bool) {
        let symbols = self.files.entry(file.id).or_default();
        if let Some(frames) = symbols.named.get(&offset) {
            return (frames.clone(), true);
        }
        symbols.file = Arc::downgrade(file);
        let module = Some(text::path(&file.path));
        let mut bare = Frame { kind: Kind::Native.into(), module, offset: Some(offset), ..Frame::default() };
        // blazesym maps the file, so it must not be used on one that has changed.
        let Some(contents) = file.contents() else { return (vec![bare], false) };
        if symbols.reader.is_none() {
            symbols.reader = Reader::open(file, contents, &self.debug_folders);
        }
        let symbol = symbols.reader.as_ref().and_then(|reader| {
            let address = reader.segments.address_of(offset)?;
            bare.offset = Some(address);
            reader.symbol(address)
        });
        let mut frames = symbol.map_or_else(|| vec![bare.clone()], |symbol| expand(&symbol, &bare));
        let internal =
            is_interpreters(file, frames.last().and_then(|outermost| outermost.function.as_deref()));
        frames.iter_mut().for_each(|frame| frame.internal = internal);
        (symbols.named.entry(offset).or_insert(frames).clone(), true)
    }

    /// Drops the symbols of files that have been closed.
    pub fn sweep(&mut self) {
        self.files.retain(|_, symbols| symbols.file.strong_count() > 0);
    }
}

/// Whether a function is a Python interpreter's own. In a program that has one linked in, only its name can tell.
fn is_interpreters(file: &MappedFile, function: Option<&str>) -> bool {
    let file_name = file.path.file_name().unwrap_or_default().to_string_lossy();
    let is_pythons = |name: &str| ["Py", "_Py", "_TAIL_CALL_"].iter().any(|prefix| name.starts_with(prefix));
    file.python_build().is_some()
        && (file_name.trim_start_matches("lib").starts_with("python") || function.is_some_and(is_pythons))
}

fn expand(symbol: &Sym, bare: &Frame) -> Vec<Frame> {
    let frame = |name: &str, code: Option<&CodeInfo>, inlined| Frame {
        function: (!name.is_empty()).then(|| text::name(name)),
        file: code.map(|code| text::path(&code.to_path())),
        line: code.and_then(|code| code.line).filter(|&line| line != 0),
        inlined,
        ..bare.clone()
    };
    let inlined = symbol.inlined.iter().rev().map(|inner| frame(&inner.name, inner.code_info.as_ref(), true));
    inlined.chain([frame(&symbol.name, symbol.code_info.as_deref(), false)]).collect()
}
