//! Naming frames from one file's symbols and debug information.
//!
//! What is parsed can take many times the memory of the names. So files are read one at a time, and none stays parsed.

use memtrace_core::{file::MappedFile, text};
use memtrace_proto::{Frame, frame::Kind};
use memtrace_symbols::{Binary, Call, Missing, Resolver, Search, Store};

use crate::linux::{memory, shrink_guard::guarded};

/// One file's compressed debug information may take this part of `--max-memory` once it is unpacked.
const UNPACKED_SHARE: u64 = 4;

/// What is parsed of it may take this part. After that, parsing starts afresh.
const PARSED_SHARE: u64 = 8;

/// How many addresses are named between looks at the daemon's memory.
const BETWEEN_CHECKS: usize = 32;

/// After this many addresses at which a file has shrunk or made a parser panic, its debug information is left alone. After
/// as many more, so are its symbols.
const MAX_FAILURES: usize = 8;

#[derive(Default)]
pub struct Named {
    /// Each offset with its frames, innermost first.
    pub frames: Vec<(u64, Vec<Frame>)>,
    /// Why some of them may lack names or lines.
    pub missing: Option<Missing>,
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

/// Names the frames at `offsets` in `file`, which is `binary`. One that can't be read is left out.
pub fn name_all(
    file: &MappedFile,
    binary: &Binary,
    search: &Search,
    offsets: &[u64],
    max_memory: u64,
) -> Named {
    let build_id = binary.build_id.as_ref().map(ToString::to_string);
    let mut named = Named::default();
    let mut rest = offsets;
    let mut failures = 0;
    while !rest.is_empty() && failures < 2 * MAX_FAILURES {
        let store = Store::new(max_memory / UNPACKED_SHARE);
        let Some(resolver) = guarded(|| Resolver::new(binary, search, &store)) else { break };
        let calls = |address| match failures {
            ..MAX_FAILURES => resolver.calls(address),
            _ => vec![Call { function: resolver.symbol(address), ..Call::default() }],
        };
        let mut ceiling = None;
        let mut has_failed = false;
        for (index, &offset) in rest.iter().enumerate() {
            rest = &rest[1..];
            let Some(frames) = guarded(|| frames_at(file, offset, build_id.as_deref(), calls)) else {
                has_failed = true;
                break;
            };
            named.frames.push((offset, frames));
            // The first address takes what all later ones need too, so the count starts after it.
            if let Some(used) = index.is_multiple_of(BETWEEN_CHECKS).then(memory::used)
                && used > *ceiling.get_or_insert(used + max_memory / PARSED_SHARE)
            {
                break;
            }
        }
        named.missing = named.missing.or_else(|| guarded(|| resolver.missing())?);
        failures += usize::from(has_failed);
        drop(resolver);
        drop(store);
        if memory::used() > max_memory / 2 {
            memory::trim();
        }
    }
    if failures >= MAX_FAILURES {
        named.missing = Some(Missing::Damaged(file.path.clone()));
    }
    named
}

fn frames_at(
    file: &MappedFile,
    offset: u64,
    build_id: Option<&str>,
    calls: impl Fn(u64) -> Vec<Call>,
) -> Vec<Frame> {
    let Some(address) = file.info().and_then(|info| info.segments.address_of(offset)) else {
        return vec![bare_frame(file, offset)];
    };
    let calls = calls(address);
    let internal = is_interpreters(file, calls.last().and_then(|outermost| outermost.function.as_deref()));
    let frame = |(index, call): (usize, &Call)| Frame {
        function: call.function.as_deref().map(text::name),
        file: call.file.as_deref().map(text::name),
        line: call.line,
        inlined: index + 1 < calls.len(),
        internal,
        build_id: build_id.map(Into::into),
        ..bare_frame(file, address)
    };
    calls.iter().enumerate().map(frame).collect()
}

/// Whether a function is a Python interpreter's own. In a program that has one linked in, only its name can tell.
fn is_interpreters(file: &MappedFile, function: Option<&str>) -> bool {
    let file_name = file.path.file_name().unwrap_or_default().to_string_lossy();
    let version = file_name.trim_start_matches("lib").strip_prefix("python");
    let is_plain = version.is_some_and(|version| version.chars().all(|c| "0123456789.dtso".contains(c)));
    let is_pythons = |name: &str| ["Py", "_Py", "_TAIL_CALL_"].iter().any(|prefix| name.starts_with(prefix));
    file.python_build().is_some() && (is_plain || function.is_some_and(is_pythons))
}
