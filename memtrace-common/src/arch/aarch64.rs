//! Frames on aarch64.
//!
//! A call leaves its return address in a register, x30. A function that makes calls of its own saves it beside x29, in
//! a *frame record*, which GCC puts at the bottom of the frame and Clang near the top.

use bytemuck::{Pod, Zeroable};

use super::{
    base,
    memory::{Memory, is_in_frame},
};

/// The largest size that a kernel's pages can have.
pub const LARGEST_PAGE: usize = 64 << 10;

/// How far a call moves the stack pointer.
pub const PUSHED_BY_CALL: u64 = 0;

/// A process gets no address from here on, unless it asks for one.
pub const ADDRESS_LIMIT: u64 = 1 << 48;

/// What [`unsigned`] leaves of an address, which depends on the kernel. The daemon sets it before it loads the programs.
#[cfg(target_arch = "bpf")]
#[unsafe(no_mangle)]
static ADDRESS_MASK: u64 = 0;

/// A return address as it was before its function signed it.
#[inline(always)]
pub fn unsigned(word: u64) -> u64 {
    #[cfg(target_arch = "bpf")]
    // SAFETY: it is a static. The read is volatile because the loader changes the value.
    let word = word & unsafe { core::ptr::read_volatile(&raw const ADDRESS_MASK) };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it only changes that register. It is `xpaclri`, which does nothing on a processor that can't sign.
    let word = unsafe {
        let stripped: u64;
        core::arch::asm!("hint #7", inout("lr") word => stripped, options(nomem, nostack, pure, preserves_flags));
        stripped
    };
    word % ADDRESS_LIMIT
}

/// Whether `thread`, a `pthread_t`, is the one with this thread pointer, or with any other address in its control block.
/// The pointer is at the block's end, and the block's length depends on the C library.
#[inline(always)]
pub const fn is_thread_at(thread: u64, pointer: u64) -> bool {
    thread != 0 && pointer.wrapping_sub(thread) < 4096
}

/// The registers that finding a caller can depend on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Registers {
    /// An address inside the frame's current instruction: the return address minus one, since a call can be
    /// its function's last instruction, or the exact address where a signal interrupted.
    pub pc: u64,
    /// The stack pointer.
    pub sp: u64,
    /// x29.
    pub bp: u64,
    /// x30, in a frame that a signal, a fault or a system call has interrupted. In one that has made a call it is 0, or
    /// [`AFTER_GUESS`].
    pub lr: u64,
    /// How many frames have been passed by their frame pointers, for want of unwind information.
    pub guesses: u64,
}

/// In [`Registers::lr`]: the callee was passed by its frame pointer, which doesn't say where its frame ended. So `sp` may be
/// too low.
pub const AFTER_GUESS: u64 = 1;

/// How to get from a frame, at one instruction, to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    /// See [`base`]. It is a whole number of words.
    pub offset: i32,
    /// How many words below the frame address x30 is saved; 0 if it is still in its register.
    pub lr_slot: u32,
    /// Like `lr_slot`, for x29.
    pub bp_slot: u32,
    /// One of [`base`].
    pub base: u8,
    /// Whether the function is the evaluator of a Python interpreter.
    pub runs_python: bool,
}

/// The bits that the offset and the slot of x30 each have. That is enough for a frame of 8 MiB.
const WORDS_BITS: u32 = 20;
const MAX_WORDS: u64 = (1 << WORDS_BITS) - 1;

impl Rule {
    /// That of a function's first instruction.
    pub const AT_ENTRY: Self = Self { lr_slot: 0, ..Self::new(base::SP, 0) };

    /// A rule in which only the return address is saved, in the frame's top word.
    #[inline(always)]
    pub const fn new(base: u8, offset: i32) -> Self {
        Self { offset, lr_slot: 1, bp_slot: 0, base, runs_python: false }
    }

    /// How many words below the frame address the return address is; 0 if it is in its register.
    #[inline(always)]
    pub const fn return_slot(self) -> u64 {
        self.lr_slot as u64
    }

    /// A frame that has made a call has lost what x30 held.
    #[inline(always)]
    pub(super) const fn applies_to(self, registers: &Registers) -> bool {
        self.lr_slot != 0 || registers.lr > AFTER_GUESS
    }

    /// The rule as one word, as the maps hold it. The slot of x29 is kept as its distance from that of x30. A rule that
    /// doesn't fit comes back changed.
    #[inline(always)]
    pub const fn to_bits(self) -> u64 {
        let apart = if self.bp_slot == 0 { 0 } else { self.bp_slot.wrapping_sub(self.lr_slot) as u8 };
        (self.offset as u64 / 8) & MAX_WORDS
            | (self.lr_slot as u64 & MAX_WORDS) << WORDS_BITS
            | (apart as u64) << 40
            | (self.base as u64) << 48
            | (self.runs_python as u64) << 56
    }

    /// The inverse of [`Self::to_bits`].
    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        let lr_slot = (bits >> WORDS_BITS & MAX_WORDS) as u32;
        let apart = (bits >> 40) as i8;
        Self {
            offset: (bits & MAX_WORDS) as i32 * 8,
            lr_slot,
            bp_slot: if apart == 0 { 0 } else { lr_slot.wrapping_add_signed(apart as i32) },
            base: (bits >> 48) as u8,
            runs_python: bits >> 56 != 0,
        }
    }
}

/// Offsets into the kernel's `ucontext_t`.
pub mod ucontext {
    /// The start of the alternate signal stack.
    pub const SIGNAL_STACK: u64 = 16;
    /// The size of the alternate signal stack.
    pub const SIGNAL_STACK_SIZE: u64 = 32;
    pub(super) const BP: u64 = 416;
    pub(super) const LR: u64 = 424;
    /// The interrupted code's stack pointer.
    pub const SP: u64 = 432;
    pub(super) const PC: u64 = 440;
}

/// A signal's frame has its `siginfo_t` below the context.
const SIGNAL_INFO_LEN: u64 = 128;

// These functions read upwards, so that a reader that holds one page at a time loads each page once.

#[inline(always)]
pub(super) fn leave_function(registers: &mut Registers, rule: Rule, memory: &mut impl Memory) -> Option<()> {
    let bp_below = 8 * u64::from(rule.bp_slot);
    let has_record = rule.bp_slot == rule.lr_slot.wrapping_add(1);
    let frame = if registers.lr == AFTER_GUESS && has_record && is_in_frame(registers.bp, registers.sp) {
        registers.bp.wrapping_add(bp_below)
    } else {
        let from = if rule.base == base::SP { registers.sp } else { registers.bp };
        from.wrapping_add(i64::from(rule.offset) as u64)
    };
    if rule.bp_slot != 0 {
        registers.bp = memory.word(frame.wrapping_sub(bp_below))?;
    }
    if rule.lr_slot != 0 {
        registers.lr = memory.word(frame.wrapping_sub(8 * rule.return_slot()))?;
    }
    registers.pc = unsigned(registers.lr).wrapping_sub(1);
    registers.lr = 0;
    registers.sp = frame;
    Some(())
}

#[inline(always)]
pub(super) fn leave_by_frame_pointer(registers: &mut Registers, memory: &mut impl Memory) -> Option<()> {
    let record = registers.bp;
    registers.bp = memory.word(record)?;
    registers.pc = unsigned(memory.word(record.wrapping_add(8))?).wrapping_sub(1);
    registers.lr = AFTER_GUESS;
    registers.sp = record.wrapping_add(16);
    Some(())
}

#[inline(always)]
pub(super) fn leave_signal_handler(registers: &mut Registers, memory: &mut impl Memory) -> Option<()> {
    let context = registers.sp.wrapping_add(SIGNAL_INFO_LEN);
    registers.bp = memory.word(context.wrapping_add(ucontext::BP))?;
    registers.lr = memory.word(context.wrapping_add(ucontext::LR))?;
    registers.sp = memory.word(context.wrapping_add(ucontext::SP))?;
    registers.pc = memory.word(context.wrapping_add(ucontext::PC))?;
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Registers = Registers { pc: 1, sp: 1000, bp: 2000, lr: 0, guesses: 0 };
    const SIGNED: u64 = 0x007a_0000_0000_0501;

    /// A frame of 64 bytes, as GCC lays it out.
    const RECORD_AT_BOTTOM: Rule = Rule { lr_slot: 7, bp_slot: 8, ..Rule::new(base::SP, 64) };
    const LEAF: Rule = Rule::AT_ENTRY;

    fn after(mut registers: Registers, rule: Rule, mut stack: &[(u64, u64)]) -> Option<Registers> {
        rule.applies_to(&registers).then_some(())?;
        leave_function(&mut registers, rule, &mut stack).map(|()| registers)
    }

    #[test]
    fn reads_the_frame_record_and_drops_the_signature() {
        let caller = after(START, RECORD_AT_BOTTOM, &[(1000, 22), (1008, SIGNED)]);
        assert_eq!(caller, Some(Registers { pc: 0x500, sp: 1064, bp: 22, ..START }));
    }

    #[test]
    fn only_an_interrupted_frame_has_its_return_address_in_the_register() {
        assert_eq!(
            after(Registers { lr: SIGNED, ..START }, LEAF, &[]),
            Some(Registers { pc: 0x500, ..START })
        );
        assert_eq!([0, AFTER_GUESS].map(|lr| after(Registers { lr, ..START }, LEAF, &[])), [None; 2]);
    }

    #[test]
    fn after_a_guess_the_frame_is_found_by_its_record() {
        let stack = &[(2000, 2400), (2008, 0x401), (2400, 22), (2408, SIGNED)];
        let mut frame = START;
        leave_by_frame_pointer(&mut frame, &mut &stack[..]);
        assert_eq!(frame.pc, 0x400);
        assert_eq!(
            after(frame, RECORD_AT_BOTTOM, stack),
            Some(Registers { pc: 0x500, sp: 2464, bp: 22, ..START })
        );
    }

    #[test]
    fn resumes_at_the_exact_interrupted_address() {
        let mut registers = START;
        leave_signal_handler(&mut registers, &mut &[(1544, 22), (1552, 11), (1560, 400), (1568, 0x500)][..]);
        assert_eq!(registers, Registers { pc: 0x500, sp: 400, bp: 22, lr: 11, guesses: 0 });
    }

    #[test]
    fn a_rule_survives_the_maps() {
        let large =
            Rule { lr_slot: 899_999, bp_slot: 900_000, runs_python: true, ..Rule::new(base::BP, 7_200_000) };
        for rule in [
            RECORD_AT_BOTTOM,
            LEAF,
            large,
            Rule { bp_slot: 2, ..LEAF },
            Rule { bp_slot: 1, ..RECORD_AT_BOTTOM },
        ] {
            assert_eq!(Rule::from_bits(rule.to_bits()), rule);
        }
    }

    #[test]
    fn a_thread_is_known_by_any_address_in_its_control_block() {
        assert_eq!(
            [0x90d0, 0x9740, 0x8fff, 0xd740].map(|at| is_thread_at(0x9000, at)),
            [true, true, false, false]
        );
        assert!(!is_thread_at(0, 0));
    }
}
