//! Naming and classifying the frames of a stack. The names are untrusted text.

use memtrace_proto::{Frame, Stack, frame::Kind};
use regex_lite::Regex;

use super::symbol;

/// What follows a path's last slash.
pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The base name. Every Python package has an `__init__.py`, so such a file keeps its folder's name too.
fn file_name(path: &str) -> &str {
    let folders = if matches!(base_name(path), "__init__.py" | "__main__.py") { 1 } else { 0 };
    path.rmatch_indices('/').nth(folders).map_or(path, |(slash, _)| &path[slash + 1..])
}

/// The function or, if it has no name, the module and offset.
pub fn function(frame: &Frame) -> String {
    let offset = frame.offset.unwrap_or(0);
    match (&frame.function, &frame.module) {
        (Some(function), _) => function.clone(),
        (None, Some(module)) => format!("{}+{offset:#x}", base_name(module)),
        (None, None) => format!("{offset:#x}"),
    }
}

/// The file and line or, failing that, the module. `None` if that adds nothing to [`function`].
pub fn location(frame: &Frame) -> Option<String> {
    match (&frame.file, frame.line) {
        (Some(file), Some(line)) => Some(format!("{}:{line}", file_name(file))),
        (Some(file), None) => Some(file_name(file).into()),
        (None, _) => {
            frame.function.as_ref().and(frame.module.as_deref()).map(|module| base_name(module).into())
        }
    }
}

/// Whether the pattern is found in the frame's function, its file and line, or its module.
pub fn matches(frame: &Frame, pattern: &Regex) -> bool {
    let line = frame.file.as_ref().zip(frame.line).map(|(file, line)| format!("{file}:{line}"));
    [&frame.function, &frame.file, &line, &frame.module]
        .into_iter()
        .flatten()
        .any(|text| pattern.is_match(text))
}

pub(crate) fn is_python(frame: &Frame) -> bool {
    frame.kind() == Kind::Python
}

const RUNTIME_LIBRARIES: &[&str] = &[
    "libc.so",
    "libstdc++.so",
    "libc++.so",
    "ld-linux",
    "ld-musl",
    "libjemalloc",
    "libtcmalloc",
    "libmimalloc",
];

/// Parts of the paths of the C++ and Rust standard libraries' sources.
const RUNTIME_SOURCES: &[&str] = &["/include/c++/", "/rustc/", "/rust/deps/", "/rustlib/src/", "/hashbrown-"];

/// Whether the frame only allocates for its caller, as `strdup` and `std::vector` do.
pub fn is_runtime(frame: &Frame) -> bool {
    let library = frame.module.as_deref().map(base_name);
    library.is_some_and(|name| RUNTIME_LIBRARIES.iter().any(|it| name.starts_with(it)))
        || frame.file.as_deref().is_some_and(|file| RUNTIME_SOURCES.iter().any(|it| file.contains(it)))
        || frame.function.as_deref().is_some_and(|name| !is_python(frame) && symbol::is_standard(name))
}

/// The index of the frame that best says who allocated: the innermost Python frame or, failing that, the innermost
/// outside the allocator and the C, C++ and Rust libraries. `None` for an empty stack.
pub fn call_site(stack: &Stack, frames: &[Frame]) -> Option<u32> {
    let first =
        |wanted: fn(&Frame) -> bool| stack.frames.iter().find(|&&index| wanted(&frames[index as usize]));
    first(is_python).or_else(|| first(|frame| !is_runtime(frame))).or(stack.frames.first()).copied()
}
