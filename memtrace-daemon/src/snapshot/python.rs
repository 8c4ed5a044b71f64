//! What there is to say about a Python process: what kind of worker it is, and where its objects live.

use hashbrown::HashMap;
use memtrace_core::{
    ledger::Account,
    process::{Identity, ObjectAllocator},
    stack::{Function, PythonFrame, PythonStack, StackRef},
};
use memtrace_proto::Note;
use memtrace_report::base_name;

const PROCESS_MODULE: &str = "multiprocessing/process.py";

/// What the user should know if Python's objects are not in the heap.
pub fn objects_note(allocator: ObjectAllocator) -> Option<Note> {
    let (kind, detail) = match allocator {
        ObjectAllocator::Malloc => return None,
        ObjectAllocator::Pymalloc => (
            "pymalloc",
            "Python keeps objects of up to 512 bytes in pymalloc's arenas, which the heap doesn't include. \
             The resident domain has their pages. To see each one, launch it with --python-objects",
        ),
        ObjectAllocator::Mimalloc => (
            "mimalloc",
            "Python keeps its objects in mimalloc's arenas, which the heap doesn't include. \
             To see them, launch it with --python-objects",
        ),
        ObjectAllocator::FreeThreaded => (
            "mimalloc",
            "free-threaded Python keeps its objects in mimalloc's arenas, which the heap doesn't include. \
             To see them, launch it with --python-objects",
        ),
    };
    Some(Note { kind: kind.into(), detail: detail.into() })
}

fn starts_worker(frame: &PythonFrame) -> bool {
    frame.function.name == "_bootstrap" && frame.function.file.ends_with(PROCESS_MODULE)
}

/// The first function of the program's own that multiprocessing has called. A forked worker's stack goes on into
/// its parent's frames, so the innermost start is the one that counts.
fn worker_function(stack: &PythonStack) -> Option<&Function> {
    let frames = Vec::from_iter(stack.iter());
    let start = frames.iter().position(|frame| starts_worker(frame))?;
    let library = frames[start].function.file.strip_suffix(PROCESS_MODULE)?;
    let is_plumbing = |function: &Function| {
        function.name == "<module>"
            || function.file.starts_with("<frozen ")
            || function.file.contains("/multiprocessing/")
            || function.file.strip_prefix(library).is_some_and(|rest| !rest.starts_with("site-packages/"))
    };
    frames[..start].iter().rev().map(|frame| &*frame.function).find(|function| !is_plumbing(function))
}

/// A name for one of multiprocessing's processes, whose command lines all look alike.
pub fn label<'a>(
    identity: &Identity,
    accounts: impl Iterator<Item = &'a Account<StackRef>>,
) -> Option<String> {
    let program = base_name(identity.command.first()?);
    // Many native stacks have the same Python frames. Each of those has the most that any of them has allocated, and
    // that one's place.
    let mut stacks = HashMap::<_, (u64, usize)>::new();
    for (place, account) in accounts.enumerate() {
        let most = stacks.entry(&account.stack.python).or_default();
        *most = (account.counters().allocated.bytes, place).max(*most);
    }
    // Just after its fork, a worker's worker is still in its parent's function.
    let works = stacks.iter().filter_map(|(stack, &most)| {
        let starts = stack.iter().filter(|frame| starts_worker(frame)).count();
        Some((worker_function(stack)?, (starts, most)))
    });
    if let Some((function, _)) = works.max_by_key(|&(_, rank)| rank) {
        return Some(format!("{program} worker: {} ({})", function.name, base_name(&function.file)));
    }
    let imports = |module: &str| {
        identity.command.iter().any(|word| word.contains(&format!("from multiprocessing.{module} import")))
    };
    let role = match () {
        () if imports("resource_tracker") => "resource tracker",
        () if imports("forkserver") && !identity.forked => "fork server",
        () if imports("forkserver") || imports("spawn") => "worker",
        () if stacks.keys().flat_map(|stack| stack.iter()).any(starts_worker) => "worker",
        () => return None,
    };
    Some(format!("{program} {role}"))
}
