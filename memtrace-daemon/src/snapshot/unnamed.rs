//! The notes that say why a process's largest stacks lack names or lines, and how to get them.

use std::{borrow::Cow, cmp::Reverse};

use hashbrown::{HashMap, HashSet};
use memtrace_core::{
    FileId,
    file::MappedFile,
    process::{Gap, Summary},
    stack::StackRef,
    text,
};
use memtrace_proto::{self as proto, Frame, Note};
use memtrace_report::{findings::jit_hint, frame::is_runtime, installed};
use memtrace_symbols::{Fetch, Missing};

use super::tables::Tables;
use crate::files::build_id;

/// How many of a domain's stacks are looked at.
const MAX_STACKS: usize = 256;

/// A file gets a note if it is in stacks that have this many thousandths of a domain, and is among so many largest.
const MIN_SHARE: u64 = 10;
const MAX_FILES: usize = 3;

/// What a file's frames lack.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lack {
    Lines,
    Names,
}

/// The largest stacks of each domain, with their millionths of its peak or its live bytes.
fn largest_stacks(image: &Summary) -> impl Iterator<Item = (&StackRef, u64)> {
    image.domains.iter().flat_map(|domain| {
        let total = &domain.statement.total;
        let share = |part: u64, whole: u64| (u128::from(part) * 1_000_000 / u128::from(whole.max(1))) as u64;
        let mut stacks = Vec::new();
        for account in &domain.statement.accounts {
            let own = account.counters();
            let share = share(own.peak.bytes, total.peak.bytes).max(share(own.live.bytes, total.live.bytes));
            stacks.extend((share > 0).then_some((&account.stack, share)));
        }
        if stacks.len() > MAX_STACKS {
            stacks.select_nth_unstable_by_key(MAX_STACKS, |&(_, share)| Reverse(share));
            stacks.truncate(MAX_STACKS);
        }
        stacks
    })
}

/// `process` describes `image`, which has these `gaps`. Must be called after its stacks have been entered.
pub fn notes(image: &Summary, process: &proto::Process, gaps: &[Gap], tables: &Tables) -> Vec<Note> {
    let mut lacking = HashMap::<FileId, (u64, Lack)>::new();
    let mut generated = Vec::new();
    for (stack, share) in largest_stacks(image) {
        let mut counted = HashSet::new();
        let mut has_unnamed_code = false;
        let mut frames = stack.frames().peekable();
        while let Some(frame) = frames.next() {
            let named = tables.named(frame);
            let Some(id) = frame.file() else {
                // Where a walk has gone astray, its last address is in no code at all.
                let is_code =
                    frames.peek().is_some() || stack.cut.is_none() || is_of_jit_runtime(process, image);
                has_unnamed_code |= is_code && named.iter().all(|it| it.function.is_none());
                continue;
            };
            if let Some(lack) = lack(&named, tables.names().missing(id), !stack.python.is_empty()) {
                let (total, worst) = lacking.entry(id).or_insert((0, lack));
                *total += if counted.insert(id) { share } else { 0 };
                *worst = lack.max(*worst);
            }
        }
        if has_unnamed_code {
            generated.push(stack);
        }
    }
    let mut files =
        Vec::from_iter(image.files.iter().filter_map(|used| Some((&used.file, lacking.get(&used.file.id)?))));
    files.retain(|(file, (share, _))| {
        *share >= MIN_SHARE * 1000 && file.info().is_some_and(|it| !it.segments.0.is_empty())
    });
    files.sort_by_key(|&(file, &(share, lack))| Reverse((lack, share, &file.path)));
    let of_files = files.into_iter().filter_map(|(file, &(_, lack))| missing_symbols(file, lack, tables));
    let is_explained = gaps.iter().any(|gap| matches!(gap, Gap::PerfMapRefused(..)));
    let of_jit = (!generated.is_empty() && !is_explained).then(|| unnamed_jit(process, &generated, tables));
    of_jit.into_iter().chain(of_files.take(MAX_FILES)).collect()
}

fn is_of_jit_runtime(process: &proto::Process, image: &Summary) -> bool {
    memtrace_report::process::program(process) == "node"
        || image.files.iter().any(|it| it.file.path.ends_with("libjvm.so"))
}

/// `None` unless the user is likely to miss it. Under a Python line, nobody looks into a package's extension.
fn lack(frames: &[Frame], missing: Option<&Missing>, has_python: bool) -> Option<Lack> {
    let outermost = frames.last().filter(|it| !it.internal && !is_runtime(it))?;
    let module = outermost.module.as_deref().filter(|it| it.starts_with('/'))?;
    let is_installed = installed::is_installed(module);
    // Nor into the few frames of the JVM's launcher.
    if is_installed && (has_python || module.ends_with("/bin/java")) {
        return None;
    } else if frames.iter().any(|it| it.function.is_none()) {
        return Some(Lack::Names);
    }
    let is_own_program =
        !is_installed && !installed::is_shared_library(module) && !installed::is_interpreter(module);
    let is_missed = is_own_program || !matches!(missing, Some(Missing::DebugInfo { .. }));
    (outermost.file.is_none() && missing.is_some() && is_missed).then_some(Lack::Lines)
}

/// The text begins with the file's path and ` has no `, by which `memtracectl` drops it once it has named the frames.
fn missing_symbols(file: &MappedFile, lack: Lack, tables: &Tables) -> Option<Note> {
    let path = text::path(&file.path);
    let get = |thing: &str| match (build_id(file), tables.names().fetch(file.id)) {
        (None, _) => format!("Put {thing} beside it, or give memtraced a --debug-dir"),
        (Some(_), None) => format!(
            "Install {thing} (a -dbgsym or -debuginfo package has it) and trace again, or name the frames with `memtracectl report --debuginfod` or `--debug-dir DIR`"
        ),
        (Some(_), Some(Fetch::Pending)) => {
            format!("debuginfod was still fetching {thing}; `memtracectl report --debuginfod` waits for it")
        }
        (Some(_), Some(Fetch::Done)) => format!("What debuginfod has sent doesn't help. Install {thing}"),
        (Some(_), Some(Fetch::Failed(why))) => format!(
            "debuginfod has failed: {why}. Install {thing}, or use `memtracectl report --debug-dir DIR`"
        ),
    };
    let id = build_id(file).map(|id| format!(" (build id {id})")).unwrap_or_default();
    let why = match tables.names().missing(file.id) {
        // The file was not read, or has a gap for this.
        None if !tables.names().has_read(file.id) => return None,
        Some(Missing::Memory) => return None,
        None => "its symbols and its debug information leave that code out. Build all of it with -g, and don't strip it".into(),
        Some(Missing::DebugInfo { link: None }) if lack == Lack::Lines => "it has no debug information. Build it with -g, or in Cargo with `debug = true`".into(),
        Some(Missing::DebugInfo { link: None }) if build_id(file).is_none() => "it is stripped, and has no build id or link that leads to a debug file. Use a build that is not stripped".into(),
        Some(Missing::DebugInfo { link }) => {
            let name = link.as_deref().map(|it| format!(" {}", text::path(it))).unwrap_or_default();
            format!("it is stripped, and its debug file{name} was not found{id}. {}", get("that file"))
        }
        Some(Missing::Mismatched(stale)) => format!("the debug file {} is of another build{id}. {}", text::path(stale), get("the right one")),
        Some(Missing::Damaged(damaged)) => format!("the debug information in {} is damaged. Build or install it again", text::path(damaged)),
        Some(Missing::Supplement(link, _)) => format!("its debug information needs the dwz file {}, which was not found. {}", text::path(link), get("that file")),
        Some(Missing::SplitFile(dwo)) => format!(
            "it was built with -gsplit-dwarf, and {} was not found or is of another build. Keep the .dwo files or pack them into {path}.dwp, and trace again; or give `memtracectl report --debug-dir` a folder with those and the binary",
            text::path(dwo)
        ),
    };
    let what =
        if lack == Lack::Names { "names for some frames" } else { "lines or inlined calls for some frames" };
    Some(Note { kind: "missing_symbols".into(), detail: format!("{path} has no {what}: {why}") })
}

fn unnamed_jit(process: &proto::Process, stacks: &[&StackRef], tables: &Tables) -> Note {
    let distinct = HashSet::<_>::from_iter(stacks.iter().flat_map(|stack| stack.frames()));
    let frames: Vec<Cow<[Frame]>> = distinct.into_iter().map(|frame| tables.named(frame)).collect();
    let hint = jit_hint(process, frames.iter().flat_map(|frames| frames.iter()));
    let hint =
        hint.as_deref().unwrap_or("To name them, have its runtime write a perf map, /tmp/perf-PID.map.");
    let detail = format!("some of its frames are in generated code, and have no names. {hint}");
    Note { kind: "unnamed_jit".into(), detail }
}
