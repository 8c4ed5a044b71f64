//! Whether a usage's stack holds its bytes, or only happened to be running when an allocator needed more room.

use memtrace_proto::{Frame, Snapshot, Usage};

use crate::model::{
    domain::domain_of,
    frame::{base_name, is_python},
    installed::is_interpreter,
    symbol::is_wrapper,
};

/// glibc reserves a multiple of this for each heap of its threads.
const THREAD_HEAP_BYTES: u64 = 64 << 20;
const ALLOCATOR_LIBRARIES: &[&str] =
    &["libjemalloc", "libtcmalloc", "libmimalloc", "libjvm", "libnode", "libruby"];
const ALLOCATOR_PREFIXES: &[&str] = &["runtime.", "v8::", "je_", "_rjem_", "mi_", "_mi_", "tcmalloc::"];

/// What a usage's stack has to do with its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// It asked for them, and they last until the program gives them back.
    Holder,
    /// It was the first to touch these pages. Others may have used them since.
    Toucher,
    /// An allocator took this range or segment, to divide among all its callers.
    Arena,
    /// The same, or its pages, for the allocator of Python's small objects.
    PythonArena,
}

impl Evidence {
    pub fn of(snapshot: &Snapshot, usage: &Usage) -> Self {
        match (&*domain_of(snapshot, usage).name, &*usage.kind) {
            _ if is_python_arena(snapshot, usage) => Self::PythonArena,
            ("resident", "anonymous") => Self::Toucher,
            ("mapped", "anonymous") if is_arena(snapshot, usage) => Self::Arena,
            ("cuda", _) if is_torch_segment(snapshot, usage) => Self::Arena,
            _ => Self::Holder,
        }
    }
}

fn frames<'a>(snapshot: &'a Snapshot, usage: &Usage) -> impl Iterator<Item = &'a Frame> + Clone + use<'a> {
    snapshot.stacks[usage.stack as usize].frames.iter().map(|&it| &snapshot.frames[it as usize])
}

fn function(frame: &Frame) -> &str {
    frame.function.as_deref().unwrap_or_default()
}

fn module(frame: &Frame) -> &str {
    base_name(frame.module.as_deref().unwrap_or_default())
}

fn is_libc(frame: &Frame) -> bool {
    module(frame).starts_with("libc.so") || module(frame).starts_with("ld-musl")
}

/// Whether the frame is the C library's wrapper of the system call, and nothing more.
fn is_system_call(frame: &Frame) -> bool {
    let name = function(frame).trim_end_matches("64");
    is_libc(frame) && !is_wrapper(name) && ["mmap", "mremap", "syscall"].iter().any(|it| name.ends_with(it))
}

/// Whether the usage is of the arenas in which Python keeps its small objects: in `mapped` the arenas themselves, and
/// in `resident` the pages that the interpreter was the first to write. Their stack is that of whatever code was
/// busiest, and seldom that of the objects that stay. It needs stacks whose frames have not been folded.
pub(crate) fn is_python_arena(snapshot: &Snapshot, usage: &Usage) -> bool {
    let is_interpreters = |frame: &Frame| frame.internal && !is_python(frame);
    let mut frames = frames(snapshot, usage);
    match (&*domain_of(snapshot, usage).name, &*usage.kind) {
        ("mapped", "anonymous") => frames
            .find(|frame| !is_system_call(frame))
            .is_some_and(|caller| is_interpreters(caller) && !function(caller).contains("mmap_object")),
        ("resident", "anonymous") => frames.next().is_some_and(is_interpreters),
        _ => false,
    }
}

/// Whether an anonymous mapping is an allocator's. One that malloc makes for a single large block is not.
fn is_arena(snapshot: &Snapshot, usage: &Usage) -> bool {
    let all = frames(snapshot, usage);
    let mut callers =
        all.clone().skip_while(|frame| is_system_call(frame)).take_while(|it| !is_python(it)).peekable();
    let Some(&caller) = callers.peek() else { return true };
    if callers.clone().take(4).any(|frame| function(frame).ends_with("brk")) {
        return true;
    } else if is_libc(caller) {
        let counters = usage.counters.unwrap_or_default();
        let size = counters.allocated_bytes / counters.allocated_count.max(1);
        return size > 0 && size.is_multiple_of(THREAD_HEAP_BYTES);
    }
    // A stripped static program has its allocator inside, with no name to know it by.
    let is_unknown = caller.function.is_none() && !all.take(1).any(is_libc);
    let is_runtime =
        ALLOCATOR_LIBRARIES.iter().any(|it| module(caller).starts_with(it)) || is_interpreter(module(caller));
    let allocates = |frame: &Frame| {
        is_wrapper(function(frame)) || ALLOCATOR_PREFIXES.iter().any(|it| function(frame).starts_with(it))
    };
    is_unknown || is_runtime || callers.take(16).any(allocates)
}

/// Whether PyTorch's caching allocator took the memory, and has told of the blocks in it.
fn is_torch_segment(snapshot: &Snapshot, usage: &Usage) -> bool {
    let domains = &snapshot.processes[usage.process as usize].domains;
    domains.iter().any(|it| it.name == "torch" && it.device.as_deref() != Some("cpu"))
        && frames(snapshot, usage)
            .any(|it| module(it).starts_with("libc10_cuda") || function(it).contains("CUDACachingAllocator"))
}
