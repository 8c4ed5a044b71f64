//! Copying a function's first instruction, which has its probe, so that it can be entered behind that.
//!
//! A stub has two parts with fixed unwind information, of which one is used. The first keeps the frame address in x17, which is
//! free between functions, since the instruction may move the stack pointer. The second is for a function that signs its
//! return address.

use memtrace_common::arch::instruction::{Instruction, LEN, SIGN};

/// How much of a function is looked at.
pub const PROLOGUE_LEN: usize = LEN as usize;

/// With both parts.
pub const STUB_LEN: usize = 24;

/// Where the second part starts.
const SIGNING: u64 = 16;

/// `mov x17, sp`.
const KEEP_FRAME: u32 = 0x9100_03f1;

/// The low bits of `distance`, if it has no others.
fn field(distance: i64, bits: u32) -> Option<u32> {
    matches!(distance >> (bits - 1), -1 | 0).then_some(distance as u32 & ((1 << bits) - 1))
}

/// A `b` at `address`. It needs no landing pad at its target, as a jump through a register would.
fn jump(address: u64, target: u64) -> Option<u32> {
    Some(0x1400_0000 | field(target.wrapping_sub(address) as i64 >> 2, 26)?)
}

/// Writes a stub that does what the function at `from` does, whose `code` is as its file has it. `stub` will be at `address`.
/// Returns where the stub begins. `None` if the instruction can't be moved, or the two are too far apart.
pub fn relocate(
    code: &[u8; PROLOGUE_LEN],
    from: u64,
    stub: &mut [u8; STUB_LEN],
    address: u64,
) -> Option<u64> {
    let first = u32::from_le_bytes(*code);
    let back = |at: u64| jump(address + at, from + LEN);
    let (words, start) = match Instruction::of(first) {
        _ if first == SIGN => ([0, 0, 0, 0, SIGN, back(SIGNING + LEN)?], SIGNING),
        Instruction::Plain => ([KEEP_FRAME, first, back(8)?, 0, 0, 0], 0),
        Instruction::Jump(offset) => ([jump(address, from.wrapping_add_signed(offset))?, 0, 0, 0, 0, 0], 0),
        Instruction::Branch(offset, bits) => {
            let over_the_jump_back = first & !(((1 << bits) - 1) << 5) | 2 << 5;
            let away = jump(address + 12, from.wrapping_add_signed(offset))?;
            ([KEEP_FRAME, over_the_jump_back, back(8)?, away, 0, 0], 0)
        }
        Instruction::PageAddress(offset, register) => {
            let pages = (from.wrapping_add_signed(offset) >> 12).wrapping_sub((address + 4) >> 12);
            let pages = field(pages as i64, 21)?;
            (
                [
                    KEEP_FRAME,
                    0x9000_0000 | (pages & 3) << 29 | (pages >> 2) << 5 | register,
                    back(8)?,
                    0,
                    0,
                    0,
                ],
                0,
            )
        }
        _ => return None,
    };
    *stub = bytemuck::cast(words.map(u32::to_le));
    Some(address + start)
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
        let start = relocate(&first.to_le_bytes(), FROM, &mut out, STUB)?;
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
        assert_eq!(stub(0xb400_0080), Some(vec![KEEP_FRAME.into(), STUB + 12, FROM + 4, FROM + 16]));
        assert_eq!(stub(0xb7ff_ffc0), Some(vec![KEEP_FRAME.into(), STUB + 12, FROM + 4, FROM - 8]));
        assert_eq!(stub(0x17ff_fffe), Some(vec![FROM - 8]));
        assert_eq!(stub(0xb000_0002), Some(vec![KEEP_FRAME.into(), 0x7000_6000, FROM + 4]));
    }

    #[test]
    fn a_call_a_literal_or_a_distant_function_gets_no_stub() {
        assert_eq!([stub(0x9400_0400), stub(0x5800_0040)], [None, None]);
        assert_eq!(relocate(&SIGN.to_le_bytes(), STUB + (200 << 20), &mut [0; STUB_LEN], STUB), None);
    }
}
