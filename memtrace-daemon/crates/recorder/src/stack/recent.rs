//! The short stacks that a thread has lately had. A loop goes round the same few, which then need no walk at all.

use memtrace_common::arch::{Registers, unsigned};

/// The most words of the stack that one can depend on.
const MAX_WORDS: usize = 44;

const SET_BITS: u32 = 5;
const WAYS: usize = 4;

/// What a word holds takes this many bits. Those above say how many words above the stack pointer it is.
const VALUE_BITS: u32 = 48;

#[derive(Clone, Copy)]
struct Key {
    /// Xored with the layout of the process's code.
    pc: u64,
    sp: u64,
}

struct Known {
    id: u64,
    /// If the stack depends on it.
    bp: Option<core::num::NonZeroU64>,
    len: usize,
    /// Innermost first, since those differ most often.
    words: [u64; MAX_WORDS],
}

/// A set-associative cache, by the innermost frame. It is valid when all zero, and after any use.
#[repr(C)]
pub struct Recent {
    keys: [[Key; WAYS]; 1 << SET_BITS],
    /// Counts the stacks that were added, to choose a way.
    added: usize,
    known: [[Known; WAYS]; 1 << SET_BITS],
}

#[inline(always)]
fn set_of(registers: &Registers) -> usize {
    ((registers.pc ^ registers.sp << 20).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SET_BITS)) as usize
}

impl Recent {
    pub fn clear(&mut self) {
        self.keys.as_flattened_mut().iter_mut().for_each(|key| key.sp = 0);
    }

    /// The id of the stack at `registers`, if it is known.
    #[inline(always)]
    pub fn find(&self, layout: u64, registers: &Registers) -> Option<u64> {
        let set = set_of(registers);
        let holds = |&word: &u64| {
            // SAFETY: a walk from the same stack pointer has read there, on this thread's own stack.
            let found =
                unsafe { (registers.sp as *const u64).add((word >> VALUE_BITS) as usize).read_volatile() };
            unsigned(found) == word % (1 << VALUE_BITS)
        };
        let is_it = |(key, known): &(&Key, &Known)| {
            (key.pc, key.sp) == (registers.pc ^ layout, registers.sp)
                && known.bp.is_none_or(|bp| bp.get() == registers.bp)
                && known.words[..known.len.min(MAX_WORDS)].iter().all(holds)
        };
        self.keys[set].iter().zip(&self.known[set]).find(is_it).map(|(_, known)| known.id)
    }

    /// Keeps a stack that is the same whenever these addresses hold these words, if it fits.
    #[inline(always)]
    pub fn add(
        &mut self,
        layout: u64,
        registers: &Registers,
        (id, needs_bp): (u64, bool),
        words: impl ExactSizeIterator<Item = (u64, u64)>,
    ) {
        if words.len() > MAX_WORDS {
            return;
        }
        self.added += 1;
        let set = set_of(registers);
        // The count's bits are mixed, or a loop could fall into step with it.
        let way = (self.added.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60) % WAYS;
        let known = &mut self.known[set][way];
        known.id = id;
        known.bp = core::num::NonZeroU64::new(registers.bp).filter(|_| needs_bp);
        known.len = words.len();
        let mut excess = 0;
        for (place, (address, value)) in known.words.iter_mut().zip(words) {
            let offset = address.wrapping_sub(registers.sp);
            excess |= (offset % 8) | (offset >> (64 - VALUE_BITS + 3)) | (value >> VALUE_BITS);
            *place = (offset / 8) << VALUE_BITS | value;
        }
        self.keys[set][way] =
            Key { pc: registers.pc ^ layout, sp: if excess == 0 { registers.sp } else { 0 } };
    }
}
