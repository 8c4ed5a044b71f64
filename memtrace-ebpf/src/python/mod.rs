//! Taking the running thread's Python stack. By the time the daemon could look, it would have changed.

mod code;
mod continuity;

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::map,
    maps::{HashMap, LruHashMap},
};
use memtrace_common::{
    MAX_FRAMES,
    hash::mix,
    maps::{FileStamp, MAX_PROCESSES, Process},
    python::{Interpreter, Loaded, Objects, Visit},
    record::{PythonFrame, end},
};

use crate::{
    arch,
    kernel::{CONTINUE, STOP, checked_once, opaque, repeat},
    thread::{PythonState, Thread},
    user::user_word,
};

/// The builds of CPython that the daemon has inspected, by file key.
#[map]
static INTERPRETERS: LruHashMap<u64, Interpreter> = LruHashMap::with_max_entries(1024, 0);

/// By image, from the daemon: for a process that loaded its interpreter before that was in [`INTERPRETERS`].
#[map]
static LOADED: HashMap<u64, Loaded> = HashMap::with_max_entries(MAX_PROCESSES, BPF_F_NO_PREALLOC);

/// The most thread states that are searched.
const MAX_SEARCH: u32 = 8192;

/// The context that [`repeat`] passes to the bodies of the loops.
struct LoopContext<'a> {
    thread: &'a mut Thread,
    interpreter: &'a Interpreter,
}

/// Records where the interpreter is loaded, if this mapping is of a known one. A second interpreter in the process is
/// ignored: it never runs, since the dynamic linker binds every call to the first.
#[inline(always)]
pub fn detect_interpreter(process: &mut Process, stamp: &FileStamp, start: u64, end: u64, file_offset: u64) {
    let file_key = stamp.key();
    if (process.python.file_key == 0 || process.python.file_key == file_key)
        // SAFETY: the daemon never changes what a key stands for.
        && let Some(interpreter) = unsafe { INTERPRETERS.get(file_key) }
        && let Some(anchor) = interpreter.anchor_in(start, end, file_offset)
    {
        process.python = Loaded { file_key, anchor };
    }
}

#[inline(always)]
pub fn loaded_in(process: &Process) -> Loaded {
    // SAFETY: the value is copied at once.
    *unsafe { LOADED.get(process.books) }.unwrap_or(&process.python)
}

/// Adds the Python frames to the walk that the thread has just made, whose header must name the image. It must be
/// called after each walk, even if there can't be any.
#[inline(always)]
pub fn walk(thread: &mut Thread, process: &Process, may_have_frames: bool) {
    if !may_have_frames {
        return continuity::note_walk(thread, process, false);
    }
    let loaded = loaded_in(process);
    // SAFETY: the daemon never changes what a key stands for.
    let interpreter = unsafe { INTERPRETERS.get(loaded.file_key) };
    continuity::note_walk(thread, process, interpreter.is_some());
    let Some(interpreter) = interpreter else { return };
    let state = &mut thread.python;
    state.cursor.reset();
    state.anchor = loaded.anchor;
    state.last_file[0] = 0;
    state.sees_malloc = continuity::walks_each_malloc(process).into();

    thread.stack.walk.python_end = end::UNREADABLE;
    if find_python_thread(thread, interpreter) != 0 && thread.python.cursor.frame != 0 {
        thread.stack.walk.python_end = end::TOO_DEEP;
        // Each visible frame can come with two hidden ones: the evaluator's entry frame, and a shim.
        let round =
            |_, context: &mut LoopContext| pass_python_frame(context.thread, context.interpreter) as i64;
        repeat(3 * MAX_FRAMES as u32 + 2, round, &mut LoopContext { thread, interpreter });
    }
}

checked_once!(find_python_thread = find_top_frame(thread: Thread, interpreter: Interpreter));
checked_once!(pass_python_frame = visit_frame(thread: Thread, interpreter: Interpreter));

/// Finds the running thread's `PyThreadState` by its thread pointer, and puts the cursor on its innermost frame.
/// The state that holds the GIL won't do, since extensions allocate with the GIL released.
#[inline(always)]
fn find_top_frame(thread: &mut Thread, layout: &Interpreter) -> bool {
    let state = &mut thread.python;
    state.thread_addresses = arch::thread_addresses();
    let Some(newest @ 1..) = user_word(state.anchor.wrapping_add(layout.interpreters)) else { return false };
    // A thread that has gone into a newer interpreter keeps its frames in the older one.
    if state.interpreter == newest
        && state.buffer.load(state.thread_state, layout.thread_len)
        && state.buffer.field(layout.thread_interpreter) == newest
        && let Some(frame) = own_top_frame(state, layout)
    {
        state.cursor.frame = frame;
        return true;
    }
    state.interpreter = newest;
    state.thread_state = user_word(newest + u64::from(layout.interpreter_threads)).unwrap_or(0);
    repeat(MAX_SEARCH, try_thread_state, &mut LoopContext { thread, interpreter: layout });
    thread.python.cursor.frame != 0
}

/// The innermost frame of the thread state in the buffer, if that is the running thread's.
#[inline(always)]
fn own_top_frame(state: &PythonState, layout: &Interpreter) -> Option<u64> {
    state.thread_addresses.iter().find_map(|&address| layout.top_frame(address, &state.buffer))
}

#[inline(always)]
fn try_thread_state(_: u64, context: &mut LoopContext) -> i64 {
    let state = &mut context.thread.python;
    let layout = context.interpreter;
    if state.thread_state == 0 || !state.buffer.load(state.thread_state, layout.thread_len) {
        let Some(next @ 1..) = user_word(state.interpreter + u64::from(layout.interpreter_next)) else {
            return STOP;
        };
        state.interpreter = next;
        state.thread_state = user_word(next + u64::from(layout.interpreter_threads)).unwrap_or(0);
    } else if let Some(frame) = own_top_frame(state, layout) {
        state.cursor.frame = frame;
        return STOP;
    } else {
        state.thread_state = state.buffer.field(layout.thread_next);
    }
    CONTINUE
}

#[inline(always)]
fn visit_frame(thread: &mut Thread, interpreter: &Interpreter) -> i64 {
    let state = &mut thread.python;
    let outcome = if state.cursor.frame == 0 {
        end::WHOLE
    } else {
        match interpreter.visit(state.anchor, &mut state.cursor, &mut state.buffer) {
            Visit::Hidden => return CONTINUE,
            Visit::Unreadable => end::UNREADABLE,
            Visit::Frame if state.depth >= MAX_FRAMES as u64 => end::TOO_DEEP,
            Visit::Frame if code::identify(thread, interpreter) => {
                let Thread { python: state, stack, .. } = thread;
                let code = state.code_id;
                let instruction = state.cursor.instruction;
                let call = state.cursor.call.into();
                state.record.frames[opaque(state.depth) as usize % MAX_FRAMES] =
                    PythonFrame { code, instruction, call };
                state.depth += 1;
                stack.walk.id =
                    mix(mix(stack.walk.id, code), u64::from(call) << 32 | u64::from(instruction as u32));
                return CONTINUE;
            }
            Visit::Frame => end::RULE_MISSING,
        }
    };
    thread.stack.walk.python_end = outcome;
    STOP
}
