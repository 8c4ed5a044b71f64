//! Frames on x86-64.

use bytemuck::{Pod, Zeroable};

use super::{base, memory::Memory};

/// The largest size that a kernel's pages can have.
pub const LARGEST_PAGE: usize = 4096;

/// How far a call moves the stack pointer.
pub const PUSHED_BY_CALL: u64 = 8;

/// A process gets no address from here on, unless it asks for one.
pub const ADDRESS_LIMIT: u64 = 1 << 47;

/// A return address as it was before its function signed it. None is signed here.
#[inline(always)]
pub const fn unsigned(word: u64) -> u64 {
    word
}

/// Whether `thread`, a `pthread_t`, is the one with this thread pointer.
#[inline(always)]
pub const fn is_thread_at(thread: u64, pointer: u64) -> bool {
    thread == pointer
}

/// The registers that finding a caller can depend on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Registers {
    /// An address inside the frame's current instruction: the return address minus one, since a call can be
    /// its function's last instruction, or the exact address where a signal interrupted.
    pub pc: u64,
    /// rsp.
    pub sp: u64,
    /// rbp.
    pub bp: u64,
    /// rbx, on which the dynamic linker's resolver bases its frame.
    pub bx: u64,
    /// How many frames have been passed by their frame pointers, for want of unwind information.
    pub guesses: u64,
}

/// How to get from a frame, at one instruction, to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    /// See [`base`].
    pub offset: i32,
    /// How many words below the frame address the caller's rbp is saved; 0 if it is still in rbp.
    pub bp_slot: u8,
    /// Like `bp_slot`, for rbx.
    pub bx_slot: u8,
    /// One of [`base`].
    pub base: u8,
    /// Whether the function is the evaluator of a Python interpreter.
    pub runs_python: bool,
}

impl Rule {
    /// That of a function's first instruction.
    pub const AT_ENTRY: Self = Self::new(base::SP, 8);

    /// A rule in which only the return address is saved, in the frame's top word.
    #[inline(always)]
    pub const fn new(base: u8, offset: i32) -> Self {
        Self { offset, bp_slot: 0, bx_slot: 0, base, runs_python: false }
    }

    /// How many words below the frame address the return address is.
    #[inline(always)]
    pub const fn return_slot(self) -> u64 {
        1
    }

    #[inline(always)]
    pub(super) const fn applies_to(self, _: &Registers) -> bool {
        true
    }

    /// The rule as one word, as the maps hold it.
    #[inline(always)]
    pub const fn to_bits(self) -> u64 {
        self.offset as u32 as u64
            | (self.bp_slot as u64) << 32
            | (self.bx_slot as u64) << 40
            | (self.base as u64) << 48
            | (self.runs_python as u64) << 56
    }

    /// The inverse of [`Self::to_bits`].
    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        Self {
            offset: bits as i32,
            bp_slot: (bits >> 32) as u8,
            bx_slot: (bits >> 40) as u8,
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
    pub(super) const BP: u64 = 120;
    pub(super) const BX: u64 = 128;
    /// The interrupted code's rsp.
    pub const SP: u64 = 160;
    pub(super) const IP: u64 = 168;
}

// These functions read upwards, so that a reader that holds one page at a time loads each page once.

#[inline(always)]
pub(super) fn leave_function(registers: &mut Registers, rule: Rule, memory: &mut impl Memory) -> Option<()> {
    let from = match rule.base {
        base::SP | base::AT_SP => registers.sp,
        base::BX => registers.bx,
        _ => registers.bp,
    };
    let mut frame = from.wrapping_add(i64::from(rule.offset) as u64);
    if rule.base == base::AT_BP {
        frame = memory.word(frame)?;
        registers.bp = memory.word(from)?;
    } else if rule.base == base::AT_SP {
        frame = memory.word(frame)?.wrapping_add(8);
    }
    if rule.bx_slot != 0 {
        registers.bx = memory.word(frame.wrapping_sub(8 * u64::from(rule.bx_slot)))?;
    }
    if rule.bp_slot != 0 {
        registers.bp = memory.word(frame.wrapping_sub(8 * u64::from(rule.bp_slot)))?;
    }
    let slot = frame.wrapping_sub(8);
    registers.pc = memory.word(slot)?.wrapping_sub(1);
    registers.sp = frame;
    Some(())
}

#[inline(always)]
pub(super) fn leave_by_frame_pointer(registers: &mut Registers, memory: &mut impl Memory) -> Option<()> {
    leave_function(registers, Rule { bp_slot: 2, ..Rule::new(base::BP, 16) }, memory)
}

#[inline(always)]
pub(super) fn leave_signal_handler(registers: &mut Registers, memory: &mut impl Memory) -> Option<()> {
    let context = registers.sp;
    registers.bp = memory.word(context.wrapping_add(ucontext::BP))?;
    registers.bx = memory.word(context.wrapping_add(ucontext::BX))?;
    registers.sp = memory.word(context.wrapping_add(ucontext::SP))?;
    registers.pc = memory.word(context.wrapping_add(ucontext::IP))?;
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Registers = Registers { pc: 1, sp: 1000, bp: 2000, bx: 3000, guesses: 0 };

    fn after(rule: Rule, mut stack: &[(u64, u64)]) -> Option<Registers> {
        let mut registers = START;
        leave_function(&mut registers, rule, &mut stack).map(|()| registers)
    }

    #[test]
    fn restores_saved_registers() {
        let rule = Rule { bp_slot: 2, bx_slot: 3, ..Rule::new(base::SP, 32) };
        let caller = after(rule, &[(1008, 11), (1016, 22), (1024, 0x501)]);
        assert_eq!(caller, Some(Registers { pc: 0x500, sp: 1032, bp: 22, bx: 11, guesses: 0 }));
    }

    #[test]
    fn follows_each_base() {
        let caller = |sp| Some(Registers { pc: 0x500, sp, ..START });
        assert_eq!(after(Rule::new(base::BP, 16), &[(2008, 0x501)]), caller(2016));
        assert_eq!(after(Rule::new(base::BX, 32), &[(3024, 0x501)]), caller(3032));
        assert_eq!(after(Rule::new(base::AT_SP, 40), &[(1040, 5000), (5000, 0x501)]), caller(5008));
    }

    #[test]
    fn leaves_a_realigned_frame() {
        let caller = after(Rule::new(base::AT_BP, -8), &[(1992, 5000), (2000, 22), (4992, 0x501)]);
        assert_eq!(caller, Some(Registers { pc: 0x500, sp: 5000, bp: 22, bx: 3000, guesses: 0 }));
    }

    #[test]
    fn resumes_at_the_exact_interrupted_address() {
        let mut registers = START;
        leave_signal_handler(&mut registers, &mut &[(1120, 22), (1128, 11), (1160, 400), (1168, 0x500)][..]);
        assert_eq!(registers, Registers { pc: 0x500, sp: 400, bp: 22, bx: 11, guesses: 0 });
    }

    #[test]
    fn a_frame_pointer_leads_to_the_callers_and_to_the_return_address() {
        let mut registers = START;
        leave_by_frame_pointer(&mut registers, &mut &[(2000, 22), (2008, 0x501)][..]);
        assert_eq!(registers, Registers { pc: 0x500, sp: 2016, bp: 22, ..START });
    }

    #[test]
    fn a_rule_survives_the_maps() {
        let rule = Rule { bp_slot: 255, bx_slot: 3, runs_python: true, ..Rule::new(base::AT_BP, -24) };
        assert_eq!(Rule::from_bits(rule.to_bits()), rule);
    }
}
