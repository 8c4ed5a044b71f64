//! The part of a thread's working memory that walking its Python stack uses.

use memtrace_common::{
    MAX_FRAMES,
    python::{Cursor, Text},
    record::{Header, PythonFrame, kind},
};

use super::python_buffer::Buffer;
use crate::{
    arch::ThreadAddresses,
    kernel::opaque,
    ring::{Priority, Ring, Wake},
};

#[repr(C)]
pub struct PythonState {
    /// The interpreter and the thread state in which the thread was last found, or that are being searched.
    pub interpreter: u64,
    pub thread_state: u64,
    pub thread_addresses: ThreadAddresses,
    /// See [`Loaded::anchor`](memtrace_common::python::Loaded::anchor).
    pub anchor: u64,
    pub cursor: Cursor,
    /// The id under which the daemon knows the cursor's code object.
    pub code_id: u64,
    /// A hash of the address and length of the line table that is being fingerprinted; 0 if that table is short.
    pub long_table: u64,
    /// Not 0 if each of the thread's calls of malloc leads to a walk.
    pub sees_malloc: u64,
    /// When the thread last walked its Python frames for the heap, and the books and the epoch at that time.
    pub walked_at: u64,
    pub sent_to: [u64; 2],
    /// The address and fingerprint of the last file name, which neighbouring frames tend to share.
    pub last_file: [u64; 2],
    /// The str or bytes that is being hashed or sent.
    pub text: Text,
    /// Where in the buffer the contents of `text` start.
    pub text_start: u64,
    /// The fingerprint of `text` so far.
    pub hash: u64,
    pub depth: u64,
    pub buffer: Buffer,
    /// Only the first `depth` frames are sent.
    pub record: Record,
}

#[repr(C)]
pub struct Record {
    header: Header,
    pub frames: [PythonFrame; MAX_FRAMES],
}

impl PythonState {
    /// Must be called before each stack is taken.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.depth = 0;
        self.buffer.begin_walk();
    }

    /// Sends the frames, if there are any, ahead of the walk with this header.
    #[inline(always)]
    pub fn send(&mut self, header: &Header) -> bool {
        let depth = opaque(self.depth).min(MAX_FRAMES as u64);
        if depth == 0 {
            return true;
        }
        self.record.header = Header { kind: kind::PYTHON_STACK, ..*header };
        let len = size_of::<Header>() as u64 + depth * size_of::<PythonFrame>() as u64;
        Ring::with_room(len, Priority::Allocation, Wake::WhenFilling)
            .is_some_and(|ring| ring.send(&self.record, len))
    }
}
