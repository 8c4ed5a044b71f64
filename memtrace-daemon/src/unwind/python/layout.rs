//! Where each version of CPython keeps what we read, on 64-bit Linux. A new version is a new row here.

use memtrace_common::python::{ABSENT, Interpreter, MAX_LOAD, style};

/// `interpreters` is relative to `_PyRuntime` here; [`super::inspect`] fills in the addresses.
const V3_9: Interpreter = Interpreter {
    evaluator: 0,
    interpreters: 32,
    code_type: 0,
    style: style::BYTE_INDEX,
    interpreter_next: 0,
    interpreter_threads: 8,
    thread_next: 8,
    thread_interpreter: 16,
    thread_id: 176,
    thread_frame: 24,
    cframe_frame: ABSENT,
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 104,
    frame_is_entry: ABSENT,
    frame_owner: 96,
    frame_stack_top: 72,
    frame_copy_index: ABSENT,
    object_type: 8,
    code_name: 112,
    code_file: 104,
    code_lines: 120,
    code_first_line: 40,
    code_version: ABSENT,
    code_first_traceable: ABSENT,
    code_copies: ABSENT,
    code_instructions: ABSENT,
    text_length: 16,
    text_state: 32,
    text_width_bit: 2,
    ascii_data: 48,
    compact_data: 72,
    bytes_data: 32,
    thread_len: 0,
    frame_len: 0,
    code_len: 0,
    text_header_len: 0,
};

const V3_10: Interpreter = Interpreter {
    style: style::WORD_INDEX,
    frame_instruction: 96,
    frame_owner: 88,
    frame_stack_top: 80,
    ..V3_9
};

const V3_11: Interpreter = Interpreter {
    interpreters: 40,
    style: style::ENTRY_FLAG,
    interpreter_threads: 16,
    thread_id: 152,
    thread_frame: 56,
    cframe_frame: 8,
    frame_previous: 48,
    frame_instruction: 56,
    frame_is_entry: 68,
    frame_owner: 69,
    frame_stack_top: 64,
    code_name: 120,
    code_file: 112,
    code_lines: 136,
    code_first_line: 72,
    code_first_traceable: 168,
    code_instructions: 184,
    ..V3_9
};

const V3_12: Interpreter = Interpreter {
    style: style::ENTRY_FRAME,
    interpreter_threads: 72,
    thread_id: 136,
    cframe_frame: 0,
    frame_previous: 8,
    frame_code: 0,
    frame_is_entry: ABSENT,
    frame_owner: 70,
    frame_stack_top: ABSENT,
    code_first_line: 68,
    code_version: 92,
    code_first_traceable: 176,
    code_instructions: 192,
    ascii_data: 40,
    compact_data: 56,
    ..V3_11
};

/// Where each structure's group starts in `_Py_DebugOffsets`, whose own layout changes with each version.
struct Groups {
    thread: usize,
    /// Of `thread_id` in the thread's group.
    thread_id: usize,
    frame: usize,
    code: usize,
    /// Of `co_code_adaptive` in the code object's group.
    instructions: usize,
    object: usize,
    bytes: usize,
    str: usize,
    /// Whether a free-threaded build has copies of the bytecode, and a whole byte for a str's first flag.
    has_copies: bool,
}

const GROUPS_3_13: Groups = Groups {
    thread: 152,
    thread_id: 40,
    frame: 224,
    code: 272,
    instructions: 72,
    object: 352,
    bytes: 512,
    str: 536,
    has_copies: false,
};

const GROUPS_3_14: Groups = Groups {
    thread: 176,
    thread_id: 40,
    frame: 248,
    code: 312,
    instructions: 72,
    object: 400,
    bytes: 592,
    str: 616,
    has_copies: true,
};

const GROUPS_3_15: Groups =
    Groups { thread_id: 64, frame: 312, code: 376, object: 464, bytes: 688, str: 712, ..GROUPS_3_14 };

/// How much of the start of `_PyRuntime` [`for_version`] needs.
pub const DEBUG_OFFSETS_LEN: u64 = 1024;

fn word(runtime: &[u8], at: usize) -> Option<u32> {
    u64::from_le_bytes(*runtime.get(at..)?.first_chunk()?).try_into().ok().filter(|&word| word < 1 << 30)
}

pub fn is_free_threaded(runtime: &[u8]) -> bool {
    runtime.starts_with(b"xdebugpy") && word(runtime, 16) == Some(1)
}

fn from_debug_offsets(runtime: &[u8], groups: &Groups) -> Option<Interpreter> {
    let at = |offset| word(runtime, offset);
    let Groups { thread, frame, code, .. } = *groups;
    let copies = groups.has_copies && is_free_threaded(runtime);
    let instructions = at(code + groups.instructions)?;
    let first_line = at(code + 40)?;
    let ascii = at(groups.str + 24)?;
    let code_copies = if copies { at(code + 80)? } else { ABSENT };
    runtime.starts_with(b"xdebugpy").then_some(Interpreter {
        interpreters: at(40)?.into(),
        interpreter_next: at(64)?,
        interpreter_threads: at(72)?,
        thread_next: at(thread + 16)?,
        thread_interpreter: at(thread + 24)?,
        thread_frame: at(thread + 32)?,
        thread_id: at(thread + groups.thread_id)?,
        cframe_frame: ABSENT,
        frame_previous: at(frame + 8)?,
        frame_code: at(frame + 16)?,
        frame_instruction: at(frame + 24)?,
        frame_owner: at(frame + 40)?,
        frame_copy_index: if copies { at(frame + 56)? } else { ABSENT },
        object_type: at(groups.object + 8)?,
        code_file: at(code + 8)?,
        code_name: at(code + 16)?,
        code_lines: at(code + 32)?,
        code_first_line: first_line,
        code_copies,
        code_instructions: instructions,
        text_state: at(groups.str + 8)?,
        text_length: at(groups.str + 16)?,
        ascii_data: ascii,
        bytes_data: at(groups.bytes + 16)?,
        // These are not among the debug offsets, but keep their distance from some that are.
        code_version: first_line + 24,
        code_first_traceable: instructions.min(code_copies).checked_sub(16)?,
        compact_data: ascii + 16,
        text_width_bit: if copies { 8 } else { 2 },
        ..V3_12
    })
}

/// The layout of Python 3.`minor`, given the first bytes of its `_PyRuntime`.
pub fn for_version(minor: u8, runtime: &[u8]) -> Option<Interpreter> {
    let it = match minor {
        9 => V3_9,
        10 => V3_10,
        11 => V3_11,
        12 => V3_12,
        13 => from_debug_offsets(runtime, &GROUPS_3_13)?,
        14 => from_debug_offsets(runtime, &GROUPS_3_14)?,
        15 => from_debug_offsets(runtime, &GROUPS_3_15)?,
        _ => return None,
    };
    // Each structure is allocated in whole words.
    let len = |offsets: &[u32]| {
        let last = offsets.iter().filter(|&&offset| offset != ABSENT).max()?;
        Some((last + 1).next_multiple_of(8)).filter(|&len| len <= MAX_LOAD)
    };
    Some(Interpreter {
        text_header_len: len(&[it.text_length + 8, it.text_state])?.min(it.text_state + 4),
        thread_len: len(&[it.thread_next, it.thread_interpreter, it.thread_id, it.thread_frame])?,
        frame_len: len(&[
            it.frame_previous,
            it.frame_code,
            it.frame_instruction,
            it.frame_owner,
            it.frame_copy_index,
        ])?,
        code_len: len(&[
            it.code_name,
            it.code_file,
            it.code_lines,
            it.code_version,
            it.code_first_traceable,
            it.code_copies,
        ])?,
        ..it
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_offsets_that_make_no_sense_are_refused() {
        let filled = |word: u64| [&b"xdebugpy"[..], &word.to_le_bytes().repeat(127)].concat();
        assert!(for_version(13, &filled(64)).is_some());
        for runtime in [filled(4096), filled(u64::MAX), filled(0), filled(64)[..100].to_vec(), vec![64; 1024]]
        {
            assert_eq!(for_version(14, &runtime), None);
        }
        assert_eq!(for_version(16, &filled(64)), None);
    }
}
