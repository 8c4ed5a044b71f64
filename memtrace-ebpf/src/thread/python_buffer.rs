//! Reading the Python interpreter's objects, with caches. One read of the process's memory costs as much as all the
//! other work on a frame.

use memtrace_common::{
    PAGE_SIZE,
    python::{Code, MAX_LOAD, Objects},
    record::CodePiece,
};

use crate::{
    kernel::opaque,
    user::{read_user, user_word},
};

const LOAD: usize = MAX_LOAD as usize;
/// The most that is loaded of neighbouring frames. With [`LOAD`] it makes a power of two.
const RUN: usize = 3 * LOAD;
const CODE_CACHE_BITS: u32 = 6;

/// The bytes that were last loaded. `piece` lies just before them, so that a piece of a code object can be sent
/// without a copy.
#[repr(C)]
pub struct Buffer {
    pub piece: CodePiece,
    /// One object, and then a run of neighbouring frames.
    bytes: [u8; LOAD + RUN + 8],
    /// Where in `bytes` the last load starts.
    base: u64,
    /// The addresses at which that run of frames starts and ends.
    frames: [u64; 2],
    /// The number of the present walk.
    pub walk: u64,
    /// That of the last walk if nothing has called malloc since, or else the same as `walk`.
    reliable_walk: u64,
    code_cache: [[CachedCode; 2]; 1 << CODE_CACHE_BITS],
}

/// A code object that a walk has identified. It can't die before that walk ends.
#[repr(C)]
pub struct CachedCode {
    pub address: u64,
    pub walk: u64,
    pub id: u64,
    pub first_traceable: u64,
    pub copies: u64,
    /// See [`Code::version`] and [`Code::is_lasting`]. Both are 0 until the daemon has been sent the object.
    pub version: u32,
    pub is_lasting: u32,
    /// A hash of the address and length of its line table, and that table's fingerprint.
    pub lines: [u64; 2],
}

#[inline(always)]
fn cache_index(address: u64) -> usize {
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CODE_CACHE_BITS)) as usize
}

impl Buffer {
    #[inline(always)]
    pub fn begin_walk(&mut self) {
        self.walk += 1;
        self.reliable_walk = self.walk;
        self.frames[1] = 0;
    }

    #[inline(always)]
    pub fn rely_on_last_walk(&mut self) {
        self.reliable_walk = self.walk - 1;
    }

    /// The cache entry for the code object at `address`. It may hold another.
    #[inline(always)]
    pub fn cache_entry(&mut self, address: u64) -> &mut CachedCode {
        let [first, second] = &mut self.code_cache[cache_index(address)];
        let takes_first =
            first.address == address || (second.address != address && first.walk <= second.walk);
        if takes_first { first } else { second }
    }

    #[inline(always)]
    fn cached(&self, address: u64) -> Option<&CachedCode> {
        self.code_cache[cache_index(address)].iter().find(|it| it.address == address)
    }

    /// The id of `code`, if this walk has identified it, or the last one has and it must be the same object.
    #[inline(always)]
    pub fn identified(&mut self, code: &Code) -> Option<u64> {
        let known =
            self.code_cache[cache_index(code.address)].iter_mut().find(|it| it.address == code.address)?;
        let is_same = known.is_lasting != 0 || (known.version != 0 && known.version == code.version);
        if known.walk != self.walk && !(known.walk == self.reliable_walk && is_same) {
            return None;
        }
        known.walk = self.walk;
        Some(known.id)
    }
}

impl Objects for Buffer {
    #[inline(always)]
    fn load(&mut self, address: u64, len: u32) -> bool {
        self.base = 0;
        read_user(address, &mut self.bytes[..opaque(len.into()).min(MAX_LOAD.into()) as usize])
    }

    #[inline(always)]
    fn load_stacked(&mut self, address: u64, len: u32) -> bool {
        let end = address.wrapping_add(len.into());
        if address < self.frames[0] || end > self.frames[1] || end < address {
            // The page below may not be there.
            let start = end.saturating_sub(RUN as u64).max(address & !(PAGE_SIZE as u64 - 1));
            let len = opaque(end.wrapping_sub(start)).min(RUN as u64) as usize;
            if !read_user(start, &mut self.bytes[LOAD..LOAD + len]) {
                return false;
            }
            self.frames = [start, end];
        }
        self.base = (LOAD as u64 + address).wrapping_sub(self.frames[0]);
        true
    }

    #[inline(always)]
    fn field(&self, offset: u32) -> u64 {
        let at = (self.base as usize).wrapping_add(offset as usize % LOAD) % (LOAD + RUN);
        // SAFETY: the buffer has a word to spare. Both processors allow a misaligned load.
        unsafe { self.bytes.as_ptr().add(at).cast::<u64>().read() }
    }

    #[inline(always)]
    fn fetch(&self, address: u64) -> Option<u64> {
        user_word(address)
    }

    #[inline(always)]
    fn recall(&self, address: u64, code: &mut Code) -> bool {
        let Some(known) = self.cached(address) else { return false };
        if known.walk != self.walk && !(known.walk == self.reliable_walk && known.is_lasting != 0) {
            return false;
        }
        code.address = address;
        code.first_traceable = known.first_traceable;
        code.copies = known.copies;
        true
    }
}
