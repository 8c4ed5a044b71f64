//! Telling code objects apart, and sending each one's names and line table when it is first seen. A worker can be
//! gone before the daemon could read them.

use memtrace_common::{
    PAGE_SIZE,
    hash::{SEED, mix},
    python::{Code, Interpreter, MAX_LOAD, MAX_POOLED, Objects, Text, part},
    record::{CodePiece, flag, kind},
};

use super::LoopContext;
use crate::{
    kernel::{CONTINUE, STOP, checked_once, opaque, repeat},
    ring::{Priority, Ring, Wake, header},
    sent::SentSlot,
    thread::{CachedCode, PythonState, Thread},
};

/// The most that is sent of a name, and of a line table.
const MAX_NAME: u32 = 4 * MAX_LOAD;
const MAX_LINES: u32 = 1024 * MAX_LOAD;

/// Enough for the header and the contents of most names, in one read.
const FIRST_LOAD: u32 = 192;

/// How many words each round of the hashing loop takes, since each round costs a call.
const WORDS_PER_STEP: u32 = 8;

/// Sets the state's `code_id` to that of the cursor's code, and makes sure that the daemon knows that id.
/// False if the ring has no room.
#[inline(always)]
pub fn identify(thread: &mut Thread, interpreter: &Interpreter) -> bool {
    let state = &mut thread.python;
    let Some(id) = state.buffer.identified(&state.cursor.code) else {
        return identify_code(thread, interpreter) != 0;
    };
    state.code_id = id;
    true
}

checked_once!(identify_code = identify_anew(thread: Thread, interpreter: Interpreter));
checked_once!(add_python_fingerprint = add_fingerprint(thread: Thread, interpreter: Interpreter));
checked_once!(send_code_piece = send_piece(thread: Thread, interpreter: Interpreter));

#[inline(always)]
fn identify_anew(thread: &mut Thread, interpreter: &Interpreter) -> bool {
    let context = &mut LoopContext { thread, interpreter };
    let state = &mut context.thread.python;
    state.long_table = 0;
    let code = &state.cursor.code;
    // When code is compiled in a loop, the object and all its parts come back at the same addresses, so the
    // id is a hash of the contents. From 3.12 code has a version number too, but that starts again in each interpreter.
    state.code_id = mix(SEED, code.first_line.into());
    if code.version != 0 {
        state.code_id = mix(mix(state.code_id, code.address), code.version.into());
    }
    for which in [part::NAME, part::FILE, part::LINES] {
        context.thread.python.buffer.piece.part = which;
        add_python_fingerprint(context.thread, interpreter);
    }

    let state = &mut context.thread.python;
    let Code { address, first_traceable, copies, .. } = state.cursor.code;
    let walk = state.buffer.walk;
    let lines = [state.long_table, state.hash];
    *state.buffer.cache_entry(address) = CachedCode {
        address,
        walk,
        id: state.code_id,
        first_traceable,
        copies,
        version: 0,
        is_lasting: 0,
        lines,
    };
    if !send_once(context) {
        return false;
    }
    let state = &mut context.thread.python;
    let Code { address, version, is_lasting, .. } = state.cursor.code;
    let known = state.buffer.cache_entry(address);
    known.version = version;
    known.is_lasting = is_lasting as u32;
    true
}

#[inline(always)]
fn send_once(context: &mut LoopContext) -> bool {
    let header = &context.thread.stack.walk.header;
    let Some(sent) = SentSlot::find(context.thread.python.code_id, header.image) else { return false };
    if sent.is_marked() {
        return true;
    }
    let piece = &mut context.thread.python.buffer.piece;
    piece.part = 0;
    piece.offset = 0;
    piece.header.flags = 0;
    let round = |_, context: &mut LoopContext| send_code_piece(context.thread, context.interpreter) as i64;
    repeat((2 * MAX_NAME + MAX_LINES) / MAX_LOAD, round, context);
    let whole = context.thread.python.buffer.piece.part > part::LINES;
    if whole {
        sent.mark();
    }
    whole
}

#[inline(always)]
fn address_of(state: &PythonState, which: u32) -> u64 {
    match which {
        part::NAME => state.cursor.code.parts[0],
        part::FILE => state.cursor.code.parts[1],
        _ => state.cursor.code.parts[2],
    }
}

/// Mixes the fingerprint of one part of the code into its id. The buffer's header says which part.
#[inline(always)]
fn add_fingerprint(thread: &mut Thread, interpreter: &Interpreter) -> i64 {
    let which = thread.python.buffer.piece.part;
    let context = &mut LoopContext { thread, interpreter };
    let address = address_of(&context.thread.python, which);
    if which == part::FILE && address == context.thread.python.last_file[0] {
        context.thread.python.hash = context.thread.python.last_file[1];
    } else if fingerprint(context, which, address).is_none() {
        // The parts of frozen modules lie in pages of the interpreter's file that may never have been touched.
        context.thread.python.hash = address;
    }
    let state = &mut context.thread.python;
    if which == part::FILE {
        state.last_file = [address, state.hash];
    }
    state.code_id = mix(state.code_id, state.hash);
    CONTINUE
}

/// Sets the state's `hash` from the object's contents: all of them, except that the length and start of a
/// line table will do if the code has a version number.
#[inline(always)]
fn fingerprint(context: &mut LoopContext, which: u32, address: u64) -> Option<()> {
    let state = &mut context.thread.python;
    let layout = context.interpreter;
    let in_page = PAGE_SIZE as u32 - address as u32 % PAGE_SIZE as u32;
    let loaded = in_page.min(FIRST_LOAD).max(layout.text_header_len);
    state.buffer.load(address, loaded).then_some(())?;
    // Python caches the hash of a str or a bytes once it has needed it, and holds -1 until then.
    state.hash = state.buffer.field(layout.text_length + 8);
    if state.hash != u64::MAX {
        return Some(());
    }
    let text = layout.text(which, address, &state.buffer)?;
    let numbered = state.cursor.code.version != 0;
    if which == part::LINES && text.len > MAX_POOLED && state.sees_malloc != 0 {
        // A long table is costly to hash, so the last walk's fingerprint is reused. That is safe: another table at this
        // address would have come from malloc, which would have caused a walk in between without this code.
        let key = mix(mix(SEED, address), text.len.into());
        let walk = state.buffer.walk;
        let known = state.buffer.cache_entry(state.cursor.code.address);
        state.long_table = key;
        if known.walk + 1 == walk && known.lines[0] == key {
            state.hash = known.lines[1];
            return Some(());
        }
    }
    let len = text.len.min(if which == part::LINES && numbered { FIRST_LOAD - 64 } else { MAX_LINES });
    let mut start = text.data.wrapping_sub(address);
    if start > loaded.into() || start + u64::from(len) > loaded.into() {
        state.buffer.load(text.data, len).then_some(())?;
        start = 0;
    }
    state.text_start = start;
    state.hash = mix(SEED, u64::from(text.width) << 32 | u64::from(text.len));
    state.text = Text { len, ..text };
    repeat(len.div_ceil(8 * WORDS_PER_STEP), hash_words, context);
    Some(())
}

#[inline(always)]
fn hash_words(step: u64, context: &mut LoopContext) -> i64 {
    let state = &mut context.thread.python;
    let start = state.text_start as u32;
    let len = state.text.len;
    let mut hash = state.hash;
    let done = 8 * WORDS_PER_STEP * step as u32;
    // Offsets into the buffer wrap around, so the next piece takes the place of the last.
    if done != 0
        && done.is_multiple_of(MAX_LOAD)
        && !state.buffer.load(state.text.data + u64::from(done), len - done)
    {
        return STOP;
    }
    for index in 0..WORDS_PER_STEP {
        let at = 8 * (step as u32 * WORDS_PER_STEP + index);
        let word = state.buffer.field(start + at);
        if at + 8 >= len {
            state.hash = mix(hash, word << (8 * (at + 8 - len) % 64));
            return STOP;
        }
        hash = mix(hash, word);
    }
    state.hash = hash;
    CONTINUE
}

/// Sends the piece that the buffer's header names, and makes it name the next.
#[inline(always)]
fn send_piece(thread: &mut Thread, layout: &Interpreter) -> i64 {
    let walk = &thread.stack.walk;
    let state = &mut thread.python;
    let which = state.buffer.piece.part;
    let offset = state.buffer.piece.offset;
    let address = address_of(state, which);
    if offset == 0 {
        let text = state
            .buffer
            .load(address, layout.text_header_len)
            .then(|| layout.text(which, address, &state.buffer));
        state.text = text.flatten().unwrap_or_default();
        state.text.len = state.text.len.min(if which == part::LINES { MAX_LINES } else { MAX_NAME });
    }
    let mut len = state.text.len.saturating_sub(offset).min(MAX_LOAD);
    if !state.buffer.load(state.text.data + u64::from(offset), len) {
        state.text = Text::default();
        len = 0;
    }
    let last = offset + len >= state.text.len;
    let flags = if last { flag::LAST_PIECE } else { 0 };
    state.buffer.piece = CodePiece {
        header: header(kind::CODE_PIECE, flags, walk.header.image, walk.header.tid),
        code: state.code_id,
        address,
        part: which,
        offset,
        width: state.text.width,
        first_line: state.cursor.code.first_line,
    };
    let size = size_of::<CodePiece>() as u64 + opaque(len.into()).min(MAX_LOAD.into());
    if !Ring::with_room(size, Priority::Allocation, Wake::WhenFilling)
        .is_some_and(|ring| ring.send(&state.buffer, size))
    {
        return STOP;
    }
    let piece = &mut state.buffer.piece;
    (piece.part, piece.offset) = if last { (which + 1, 0) } else { (which, offset + len) };
    if piece.part > part::LINES { STOP } else { CONTINUE }
}
