//! Copying a function's first instruction, which has its probe, so that it can be entered behind that.
//!
//! A stub has two parts with fixed unwind information, of which one is used. The first keeps the frame address in x17, which is
//! free between functions, since the instruction may move the stack pointer. The second is for a function that signs its
//! return address. The addresses of distant targets follow.

use memtrace_common::arch::instruction::{Instruction, LEN, SIGN};

/// With both parts and the addresses.
pub const STUB_LEN: usize = 56;

// Where things are in a stub, in instructions. A jump has room for two.
const JUMP_BACK: usize = 2;
const JUMP_AWAY: usize = 4;
const SIGNING: usize = 6;
const ADDRESS_BACK: usize = 10;
const ADDRESS_AWAY: usize = 12;

/// `mov x17, sp`.
const KEEP_FRAME: u32 = 0x9100_03f1;

/// The low bits of `distance`, if it has no others.
fn field(distance: i64, bits: u32) -> Option<u32> {
    matches!(distance >> (bits - 1), -1 | 0).then_some(distance as u32 & ((1 << bits) - 1))
}

struct Writer {
    words: [u32; STUB_LEN / 4],
    address: u64,
    may_go_far: bool,
}

impl Writer {
    fn address_of(&self, index: usize) -> u64 {
        self.address + index as u64 * LEN
    }

    /// A `b` reaches 128 MiB. Beyond that it takes a `ret` through x16, since a `br` would need a landing pad at its target.
    fn jump(&mut self, at: usize, target: u64, kept_at: usize) -> Option<()> {
        const LOAD_X16: u32 = 0x5800_0010;
        const RET_X16: u32 = 0xd65f_0200;
        if let Some(distance) = field(target.wrapping_sub(self.address_of(at)) as i64 >> 2, 26) {
            self.words[at] = 0x1400_0000 | distance;
            return Some(());
        }
        [self.words[at], self.words[at + 1]] = [LOAD_X16 | ((kept_at - at) as u32) << 5, RET_X16];
        [self.words[kept_at], self.words[kept_at + 1]] = [target as u32, (target >> 32) as u32];
        self.may_go_far.then_some(())
    }

    /// Returns where the stub begins.
    fn copy(&mut self, first: u32, from: u64) -> Option<usize> {
        if first == SIGN {
            self.words[SIGNING] = SIGN;
            return self.jump(SIGNING + 1, from + LEN, ADDRESS_BACK).map(|()| SIGNING);
        }
        self.words[0] = KEEP_FRAME;
        self.words[1] = match Instruction::of(first) {
            Instruction::Plain => first,
            Instruction::Jump(offset) => {
                return self.jump(0, from.wrapping_add_signed(offset), ADDRESS_AWAY).map(|()| 0);
            }
            Instruction::Branch(offset, bits) => {
                self.jump(JUMP_AWAY, from.wrapping_add_signed(offset), ADDRESS_AWAY)?;
                first & !(((1 << bits) - 1) << 5) | (JUMP_AWAY as u32 - 1) << 5
            }
            Instruction::PageAddress(offset, register) => {
                let pages = (from.wrapping_add_signed(offset) >> 12).wrapping_sub(self.address_of(1) >> 12);
                let pages = field(pages as i64, 21)?;
                0x9000_0000 | (pages & 3) << 29 | (pages >> 2) << 5 | register
            }
            _ => return None,
        };
        // The function may go on to use what its first instruction has put in x16.
        self.may_go_far &= first & 31 != 16;
        self.jump(JUMP_BACK, from + LEN, ADDRESS_BACK).map(|()| 0)
    }
}

/// Writes a stub for the function at `from`, which starts with `first`. `stub` will be at `address`. Returns where the stub
/// begins. `may_go_far` says that a `ret` needs no call to match it.
pub fn write(
    first: u32,
    from: u64,
    stub: &mut [u8; STUB_LEN],
    address: u64,
    may_go_far: bool,
) -> Option<u64> {
    let mut writer = Writer { words: [0; _], address, may_go_far };
    let start = writer.copy(first, from)?;
    *stub = bytemuck::cast(writer.words.map(u32::to_le));
    Some(writer.address_of(start))
}

#[cfg(test)]
mod tests {
    use memtrace_common::arch::instruction::words;

    use super::*;

    const FROM: u64 = 0x7000_5100;
    const STUB: u64 = 0x7000_0000;

    /// The stub's words from its start, each with the address that it leads to or computes, or else as it is.
    fn stub(first: u32) -> Option<Vec<u64>> {
        let mut out = [0; STUB_LEN];
        let start = write(first, FROM, &mut out, STUB, false)?;
        let meaning = |(address, word): (u64, u32)| match Instruction::of(word) {
            Instruction::Jump(offset) | Instruction::Branch(offset, _) => address.wrapping_add_signed(offset),
            Instruction::PageAddress(offset, _) => (address & !0xfff).wrapping_add_signed(offset),
            _ => word.into(),
        };
        Some(words(&out, STUB).filter(|it| it.0 >= start && it.1 != 0).map(meaning).collect())
    }

    #[test]
    fn a_store_or_a_signature_is_copied() {
        assert_eq!(stub(0xa9bd_7bfd), Some(vec![KEEP_FRAME.into(), 0xa9bd_7bfd, FROM + 4]));
        assert_eq!(stub(SIGN), Some(vec![SIGN.into(), FROM + 4]));
    }

    #[test]
    fn offsets_keep_their_targets() {
        // cbz x0, .+16; tbnz x0, #63, .-8; b .-8; adrp x2, .+4096
        assert_eq!(stub(0xb400_0080), Some(vec![KEEP_FRAME.into(), STUB + 16, FROM + 4, FROM + 16]));
        assert_eq!(stub(0xb7ff_ffc0), Some(vec![KEEP_FRAME.into(), STUB + 16, FROM + 4, FROM - 8]));
        assert_eq!(stub(0x17ff_fffe), Some(vec![FROM - 8]));
        assert_eq!(stub(0xb000_0002), Some(vec![KEEP_FRAME.into(), 0x7000_6000, FROM + 4]));
    }

    #[test]
    fn a_call_or_a_literal_gets_no_stub() {
        assert_eq!([stub(0x9400_0400), stub(0x5800_0040)], [None, None]);
    }

    #[test]
    fn a_distant_function_is_reached_through_x16_if_that_is_safe() {
        const FAR: u64 = 0xffff_0000_0000;
        const MOV_X16_1: u32 = 0xd280_0030;
        let mut out = [0; STUB_LEN];
        assert_eq!(
            [write(SIGN, FAR, &mut out, STUB, false), write(MOV_X16_1, FAR, &mut out, STUB, true)],
            [None; 2]
        );
        assert_eq!(write(SIGN, FAR, &mut out, STUB, true), Some(STUB + 24));
        // paciasp; ldr x16, .+12; ret x16
        let expected = [SIGN, 0x5800_0070, 0xd65f_0200, 0, 4, 0xffff, 0, 0];
        assert_eq!(Vec::from_iter(words(&out[24..], 0).map(|it| it.1)), expected);
    }
}
