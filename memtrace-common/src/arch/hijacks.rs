//! Seeing through pending return probes.

use bytemuck::{Pod, Zeroable};

use super::native::{PUSHED_BY_CALL, Registers};
use crate::PAGE_SIZE;

/// The most pending return probes that a walk can pass.
pub const MAX_HIJACKS: usize = 4;

/// Return addresses that pending return probes have replaced with their trampoline's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Hijacks {
    /// The trampoline's address, or 0 if no return probe is pending.
    pub trampoline: u64,
    /// The stack pointer at each call's entry, and the call's true return address.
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
            if registers.pc.wrapping_add(1) == self.trampoline
                && slot.wrapping_add(PUSHED_BY_CALL) == registers.sp
            {
                registers.pc = real.wrapping_sub(1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sees_through_a_pending_return_probe_but_not_a_stale_one() {
        let slots = [[0, 0], [1016 - PUSHED_BY_CALL, 0x777], [0, 0], [0, 0]];
        let undone = |pc, sp| {
            let mut registers = Registers { pc, sp, ..Registers::default() };
            Hijacks { trampoline: 0xeeee, slots }.undo(&mut registers);
            registers.pc
        };
        assert_eq!([undone(0xeeed, 1016), undone(0x500, 1016), undone(0xeeed, 2000)], [0x776, 0x500, 0xeeed]);
    }
}
