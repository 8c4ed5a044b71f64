//! One step of a stack walk on x86-64. The kernel and the daemon run this same code.

use bytemuck::{Pod, Zeroable};

use crate::{PAGE_SIZE, end};

/// A thread's stack, as far as it can be read.
pub trait Memory {
    /// The eight bytes at `address`.
    fn word(&mut self, address: u64) -> Option<u64>;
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

/// How the canonical frame address (the caller's rsp) is found. The values of [`Rule::base`].
pub mod base {
    /// It can't be.
    pub const UNKNOWN: u8 = 0;
    /// There is no caller.
    pub const OUTERMOST: u8 = 1;
    /// rsp plus the offset.
    pub const SP: u8 = 2;
    /// rbp plus the offset.
    pub const BP: u8 = 3;
    /// rbx plus the offset.
    pub const BX: u8 = 4;
    /// The word at rbp plus the offset, in a function that realigns its stack. The caller's rbp is at rbp.
    pub const AT_BP: u8 = 5;
    /// Eight more than the word at rsp plus the offset, as in hand-written cryptography.
    pub const AT_SP: u8 = 6;
    /// This is the frame that a signal handler returns to: a `ucontext_t` is at rsp.
    pub const SIGNAL: u8 = 7;
    /// The code has no unwind information, so we have to hope that it keeps a frame pointer.
    pub const FRAME_POINTER: u8 = 8;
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
    /// A rule in which no register is saved.
    #[inline(always)]
    pub const fn new(base: u8, offset: i32) -> Self {
        Self { offset, bp_slot: 0, bx_slot: 0, base, runs_python: false }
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

/// An rbp that is further above rsp than this is not taken for a frame pointer.
const MAX_FRAME: u64 = 1 << 17;

/// The most pending return probes that a walk can pass.
pub const MAX_HIJACKS: usize = 4;

/// Return addresses that pending return probes have replaced with their trampoline's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Hijacks {
    /// The trampoline's address, or 0 if no return probe is pending.
    pub trampoline: u64,
    /// Each stack slot, and the address that belongs in it.
    pub slots: [[u64; 2]; MAX_HIJACKS],
}

impl Hijacks {
    /// Whether the frame's address could be the trampoline's, which starts a page.
    #[inline(always)]
    pub fn may_affect(registers: &Registers) -> bool {
        registers.pc.wrapping_add(1).is_multiple_of(PAGE_SIZE as u64)
    }

    /// Gives a frame that returns to the trampoline its true address.
    #[inline(always)]
    pub fn undo(&self, registers: &mut Registers) {
        for [slot, real] in &self.slots {
            if registers.pc.wrapping_add(1) == self.trampoline && slot.wrapping_add(8) == registers.sp {
                registers.pc = real.wrapping_sub(1);
            }
        }
    }
}

/// Moves `registers` to the caller's frame. Returns [`end::WALKING`], or why there is none.
#[inline(always)]
pub fn step(registers: &mut Registers, rule: Rule, memory: &mut impl Memory) -> u32 {
    let mut rule = rule;
    if rule.base == base::FRAME_POINTER {
        // Only the first frame pointer must lie just above rsp. Later ones may point anywhere, since Go's chain leads
        // from one stack to another. A chain ends with 0.
        let in_chain = registers.guesses != 0;
        if in_chain && registers.bp == 0 {
            return end::WHOLE;
        }
        if !registers.bp.is_multiple_of(8)
            || !(in_chain || registers.bp.wrapping_sub(registers.sp) < MAX_FRAME)
        {
            return end::NO_UNWIND_INFO;
        }
        registers.guesses += 1;
        rule = Rule { bp_slot: 2, ..Rule::new(base::BP, 16) };
    }
    let moved = match rule.base {
        base::OUTERMOST => return end::WHOLE,
        base::SP..=base::AT_SP => leave_function(registers, rule, memory),
        base::SIGNAL => leave_signal_handler(registers, memory),
        _ => return end::NO_UNWIND_INFO,
    };
    match moved {
        None => end::UNREADABLE,
        // Code that starts a stack without saying so in its unwind information leaves a null return address.
        Some(()) if registers.pc == u64::MAX => end::WHOLE,
        Some(()) => end::WALKING,
    }
}

// Both functions read upwards, so that a reader that holds one page at a time loads each page once.

#[inline(always)]
fn leave_function(registers: &mut Registers, rule: Rule, memory: &mut impl Memory) -> Option<()> {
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
fn leave_signal_handler(registers: &mut Registers, memory: &mut impl Memory) -> Option<()> {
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

    impl Memory for &[(u64, u64)] {
        fn word(&mut self, address: u64) -> Option<u64> {
            self.iter().find(|(at, _)| *at == address).map(|(_, value)| *value)
        }
    }

    const START: Registers = Registers { pc: 1, sp: 1000, bp: 2000, bx: 3000, guesses: 0 };

    fn after(rule: Rule, mut stack: &[(u64, u64)]) -> Result<Registers, u32> {
        let hijacks = Hijacks { trampoline: 0xeeee, slots: [[0, 0], [1008, 0x777], [0, 0], [0, 0]] };
        let mut registers = START;
        let end = step(&mut registers, rule, &mut stack);
        hijacks.undo(&mut registers);
        match end {
            end::WALKING => Ok(registers),
            end => Err(end),
        }
    }

    #[test]
    fn restores_saved_registers() {
        let rule = Rule { bp_slot: 2, bx_slot: 3, ..Rule::new(base::SP, 32) };
        let caller = after(rule, &[(1008, 11), (1016, 22), (1024, 0x501)]);
        assert_eq!(caller, Ok(Registers { pc: 0x500, sp: 1032, bp: 22, bx: 11, guesses: 0 }));
    }

    #[test]
    fn follows_each_base() {
        let caller = |sp| Ok(Registers { pc: 0x500, sp, ..START });
        assert_eq!(after(Rule::new(base::BP, 16), &[(2008, 0x501)]), caller(2016));
        assert_eq!(after(Rule::new(base::BX, 32), &[(3024, 0x501)]), caller(3032));
        assert_eq!(after(Rule::new(base::AT_SP, 40), &[(1040, 5000), (5000, 0x501)]), caller(5008));
    }

    #[test]
    fn leaves_a_realigned_frame() {
        let caller = after(Rule::new(base::AT_BP, -8), &[(1992, 5000), (2000, 22), (4992, 0x501)]);
        assert_eq!(caller, Ok(Registers { pc: 0x500, sp: 5000, bp: 22, bx: 3000, guesses: 0 }));
    }

    #[test]
    fn resumes_at_the_exact_interrupted_address() {
        let caller = after(Rule::new(base::SIGNAL, 0), &[(1120, 22), (1128, 11), (1160, 400), (1168, 0x500)]);
        assert_eq!(caller, Ok(Registers { pc: 0x500, sp: 400, bp: 22, bx: 11, guesses: 0 }));
    }

    #[test]
    fn sees_through_a_pending_return_probe_but_not_a_stale_one() {
        assert_eq!(after(Rule::new(base::SP, 16), &[(1008, 0xeeee)]).map(|r| r.pc), Ok(0x776));
        assert_eq!(after(Rule::new(base::SP, 16), &[(1008, 0x501)]).map(|r| r.pc), Ok(0x500));
    }

    #[test]
    fn a_rule_survives_the_maps() {
        let rule = Rule { bp_slot: 255, bx_slot: 3, runs_python: true, ..Rule::new(base::AT_BP, -24) };
        assert_eq!(Rule::from_bits(rule.to_bits()), rule);
    }

    #[test]
    fn a_frame_pointer_is_followed_only_if_it_could_be_one() {
        let rule = Rule::new(base::FRAME_POINTER, 0);
        let mut stack = &[(2000, 0), (2008, 0x501)][..];
        let mut caller = after(rule, stack).unwrap();
        assert_eq!(caller, Registers { pc: 0x500, sp: 2016, bp: 0, bx: 3000, guesses: 1 });
        assert_eq!(step(&mut caller, rule, &mut stack), end::WHOLE);
        for bp in [0, 992, 2001, 1 << 30] {
            let end = step(&mut Registers { bp, ..START }, rule, &mut stack);
            assert_eq!(end, end::NO_UNWIND_INFO);
        }
    }

    #[test]
    fn says_why_it_stopped() {
        assert_eq!(after(Rule::new(base::OUTERMOST, 0), &[]), Err(end::WHOLE));
        assert_eq!(after(Rule::new(base::SP, 8), &[(1000, 0)]), Err(end::WHOLE));
        assert_eq!(after(Rule::new(base::UNKNOWN, 0), &[]), Err(end::NO_UNWIND_INFO));
        assert_eq!(after(Rule::new(base::SP, 8), &[]), Err(end::UNREADABLE));
    }
}
