//! One step of a stack walk.

use super::{
    base,
    memory::{Memory, is_in_frame},
    native::{Registers, Rule, leave_by_frame_pointer, leave_function, leave_signal_handler},
};
use crate::end;

/// Moves `registers` to the caller's frame. Returns [`end::WALKING`], or why there is none.
#[inline(always)]
pub fn step(registers: &mut Registers, rule: Rule, memory: &mut impl Memory) -> u32 {
    let moved = match rule.base {
        base::OUTERMOST => return end::WHOLE,
        base::SP..=base::AT_SP if rule.applies_to(registers) => leave_function(registers, rule, memory),
        base::SIGNAL => leave_signal_handler(registers, memory),
        base::FRAME_POINTER => {
            // Only the first frame pointer must lie just above the stack pointer. Later ones may point anywhere, since
            // Go's chain leads from one stack to another. A chain ends with 0.
            let in_chain = registers.guesses != 0;
            if in_chain && registers.bp == 0 {
                return end::WHOLE;
            }
            if !registers.bp.is_multiple_of(8) || !(in_chain || is_in_frame(registers.bp, registers.sp)) {
                return end::NO_UNWIND_INFO;
            }
            registers.guesses += 1;
            leave_by_frame_pointer(registers, memory)
        }
        _ => return end::NO_UNWIND_INFO,
    };
    match moved {
        None => end::UNREADABLE,
        // Code that starts a stack without saying so in its unwind information leaves a null return address.
        Some(()) if registers.pc == u64::MAX => end::WHOLE,
        Some(()) => end::WALKING,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(bp: u64) -> Registers {
        Registers { pc: 1, sp: 1000, bp, ..Registers::default() }
    }

    #[test]
    fn a_frame_pointer_is_followed_only_if_it_could_be_one() {
        let rule = Rule::new(base::FRAME_POINTER, 0);
        let mut stack = &[(2000, 0), (2008, 0x501)][..];
        let mut frame = start(2000);
        assert_eq!(step(&mut frame, rule, &mut stack), end::WALKING);
        assert_eq!([frame.pc, frame.sp, frame.bp, frame.guesses], [0x500, 2016, 0, 1]);
        assert_eq!(step(&mut frame, rule, &mut stack), end::WHOLE);
        for bp in [0, 992, 2001, 1 << 30] {
            assert_eq!(step(&mut start(bp), rule, &mut stack), end::NO_UNWIND_INFO);
        }
    }

    #[test]
    fn says_why_it_stopped() {
        let after = |base, mut stack: &[(u64, u64)]| step(&mut start(0), Rule::new(base, 8), &mut stack);
        assert_eq!(after(base::OUTERMOST, &[]), end::WHOLE);
        assert_eq!(after(base::SP, &[(1000, 0)]), end::WHOLE);
        assert_eq!(after(base::UNKNOWN, &[]), end::NO_UNWIND_INFO);
        assert_eq!(after(base::SP, &[]), end::UNREADABLE);
    }
}
