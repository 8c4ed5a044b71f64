//! Giving frames their names, when a snapshot is asked for.

use std::{
    fs::File,
    os::fd::AsRawFd,
    path::PathBuf,
    sync::{Arc, Weak},
};

use blazesym::symbolize::{
    CodeInfo, Input, Sym, Symbolizer,
    source::{Elf, Source},
};
use hashbrown::HashMap;
use memtrace_common::maps::FileStamp;
use memtrace_proto::{Frame, frame::Kind};
use object::Object;

use super::{debug_file, shrink_guard::guarded};
use crate::{
    elf::{self, Segments},
    process::{FileId, MappedFile, stamp, text},
};

/// A file's parsed symbols. Each has its own symbolizer, so that closing the file frees them.
struct Reader {
    symbolizer: Symbolizer,
    segments: Segments,
    /// A source names its descriptor.
    _contents: Arc<File>,
    /// Best first.
    sources: Vec<Source<'static>>,
    /// With its stamp when it was opened.
    debug_file: Option<(File, Option<FileStamp>)>,
}

impl Reader {
    fn open(binary: &MappedFile, handle: Arc<File>, debug_folders: &[PathBuf]) -> Option<Self> {
        let contents = &*handle;
        let (segments, has_dwarf) = elf::with(contents, |elf| {
            Some((Segments::of(elf), elf.section_by_name(".debug_info").is_some()))
        })?;
        let has_dwarf = has_dwarf && debug_file::is_safe(contents);
        let debug_file = if has_dwarf { None } else { debug_file::find(binary, contents, debug_folders) };
        let source = |file: &File, debug_syms| {
            Source::Elf(Elf { debug_syms, ..Elf::new(format!("/proc/self/fd/{}", file.as_raw_fd())) })
        };
        let dwarf = debug_file.as_ref().or(has_dwarf.then_some(contents));
        let sources =
            dwarf.map(|file| source(file, true)).into_iter().chain([source(contents, false)]).collect();
        let symbolizer = Symbolizer::builder().enable_auto_reload(false).enable_demangling(false).build();
        let debug_file = debug_file.map(|file| (stamp(&file), file)).map(|(stamp, file)| (file, stamp));
        Some(Self { symbolizer, segments, sources, debug_file, _contents: handle })
    }

    fn is_stale(&self) -> bool {
        self.debug_file.as_ref().is_some_and(|(file, opened)| stamp(file) != *opened)
    }

    /// `None` if a file has shrunk under us.
    fn frames(&self, offset: u64, mut bare: Frame) -> Option<Vec<Frame>> {
        let Some(address) = self.segments.address_of(offset) else { return Some(vec![bare]) };
        bare.offset = Some(address);
        let find =
            |source| self.symbolizer.symbolize_single(source, Input::VirtOffset(address)).ok()?.into_sym();
        guarded(|| match self.sources.iter().filter_map(find).find(|symbol| !symbol.name.is_empty()) {
            Some(symbol) => expand(&symbol, &bare),
            None => vec![bare.clone()],
        })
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
        if let Some(frames) = file.names().get(&offset) {
            return (frames.clone(), true);
        }
        let symbols = self.files.entry(file.id).or_default();
        if let Some(frames) = symbols.named.get(&offset) {
            return (frames.clone(), true);
        }
        symbols.file = Arc::downgrade(file);
        let module = Some(text::path(&file.path));
        let bare = Frame { kind: Kind::Native.into(), module, offset: Some(offset), ..Frame::default() };
        // blazesym maps the file, so it must not be used on one that has changed.
        let Some(contents) = file.contents() else { return (vec![bare], false) };
        if symbols.reader.as_ref().is_none_or(Reader::is_stale) {
            symbols.reader = Reader::open(file, contents, &self.debug_folders);
        }
        let named =
            symbols.reader.as_ref().map_or(Some(vec![bare.clone()]), |it| it.frames(offset, bare.clone()));
        let Some(mut frames) = named else {
            symbols.reader = None;
            return (vec![bare], false);
        };
        let internal =
            is_interpreters(file, frames.last().and_then(|outermost| outermost.function.as_deref()));
        frames.iter_mut().for_each(|frame| frame.internal = internal);
        (symbols.named.entry(offset).or_insert(frames).clone(), true)
    }

    /// Names the frames at `offsets`, has the file keep those names, and lets go of it.
    pub fn keep_names(&mut self, file: &Arc<MappedFile>, offsets: &[u64]) {
        for &offset in offsets {
            if let (frames, true) = self.name(file, offset) {
                file.names().insert(offset, frames);
            }
        }
        self.files.remove(&file.id);
    }

    /// Frees all that has been parsed and named.
    pub fn clear(&mut self) {
        self.files = HashMap::new();
    }

    /// Drops the symbols of files that are no longer kept.
    pub fn sweep(&mut self) {
        self.files.retain(|_, symbols| symbols.file.strong_count() > 0);
    }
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
