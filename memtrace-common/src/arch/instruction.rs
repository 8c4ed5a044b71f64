//! The few instructions of aarch64 that placing a probe, and going around one, has to tell apart.

/// Of every instruction, in bytes.
pub const LEN: u64 = 4;

/// `bti c`, the landing pad for a call through a register.
pub const LANDING_PAD: u32 = 0xd503_245f;

/// `paciasp`, which signs the return address.
pub const SIGN: u32 = 0xd503_233f;

/// What an instruction does with the program counter. Offsets are from its own address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// It computes, loads or stores, in the same way at any address.
    Plain,
    /// `b`.
    Jump(i64),
    /// `bl`.
    Call(i64),
    /// `b.cond`, `cbz`, `tbz` and their opposites. The offset starts at bit 5, and has this many bits.
    Branch(i64, u32),
    /// `adrp`, into the register with this number. The offset is from the start of its 4 KiB.
    PageAddress(i64, u32),
    /// `ret`.
    Return,
    /// `retaa` or `retab`, on which the kernel puts no probe.
    CheckedReturn,
    /// `blr`.
    IndirectCall,
    /// Anything else.
    Other,
}

fn signed(word: u32, first: u32, bits: u32) -> i64 {
    i64::from((word << (32 - first - bits)) as i32 >> (32 - bits))
}

impl Instruction {
    /// Decodes one.
    pub fn of(word: u32) -> Self {
        let is = |mask: u32, bits: u32| word & mask == bits;
        match word {
            0xd65f_03c0 => Self::Return,
            0xd65f_0bff | 0xd65f_0fff => Self::CheckedReturn,
            // nop and bti.
            _ if word == 0xd503_201f || is(0xffff_ff3f, 0xd503_241f) => Self::Plain,
            // mrs.
            _ if is(0xfff0_0000, 0xd530_0000) => Self::Plain,
            _ if is(0xfc00_0000, 0x1400_0000) => Self::Jump(signed(word, 0, 26) * 4),
            _ if is(0xfc00_0000, 0x9400_0000) => Self::Call(signed(word, 0, 26) * 4),
            _ if is(0xff00_0010, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => {
                Self::Branch(signed(word, 5, 19) * 4, 19)
            }
            _ if is(0x7e00_0000, 0x3600_0000) => Self::Branch(signed(word, 5, 14) * 4, 14),
            _ if is(0xffff_fc1f, 0xd63f_0000) => Self::IndirectCall,
            _ if is(0x9f00_0000, 0x9000_0000) => {
                Self::PageAddress((signed(word, 5, 19) << 2 | i64::from(word >> 29 & 3)) << 12, word & 31)
            }
            // adr, the loads of literals, and the exclusive loads and stores.
            _ if is(0x9f00_0000, 0x1000_0000)
                || is(0x3b00_0000, 0x1800_0000)
                || is(0x3f00_0000, 0x0800_0000) =>
            {
                Self::Other
            }
            // The groups for data with a constant, for data in registers, and for loads and stores.
            _ if is(0x1c00_0000, 0x1000_0000)
                || is(0x0e00_0000, 0x0a00_0000)
                || is(0x0a00_0000, 0x0800_0000) =>
            {
                Self::Plain
            }
            _ => Self::Other,
        }
    }
}

/// The instructions in `code`, which starts at `address`, each with its own.
pub fn words(code: &[u8], address: u64) -> impl Iterator<Item = (u64, u32)> {
    let addresses = (0..).map(move |index: u64| address.wrapping_add(index * LEN));
    addresses.zip(code.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)))
}

#[cfg(test)]
mod tests {
    use super::{Instruction::*, *};

    #[test]
    fn agrees_with_the_assembler() {
        for (word, text, expected) in [
            (0xa9bd_7bfd, "stp x29, x30, [sp, #-48]!", Plain),
            (0xd101_03ff, "sub sp, sp, #64", Plain),
            (0xaa00_03e1, "mov x1, x0", Plain),
            (0xd503_245f, "bti c", Plain),
            (0xd53b_d042, "mrs x2, tpidr_el0", Plain),
            (0x17ff_fffe, "b .-8", Jump(-8)),
            (0x9400_0400, "bl .+4096", Call(4096)),
            (0xb400_0080, "cbz x0, .+16", Branch(16, 19)),
            (0x54ff_ffe1, "b.ne .-4", Branch(-4, 19)),
            (0xb7ff_ffc0, "tbnz x0, #63, .-8", Branch(-8, 14)),
            (0xb000_0002, "adrp x2, .+4096", PageAddress(4096, 2)),
            (0xf0ff_fff0, "adrp x16, .-4096", PageAddress(-4096, 16)),
            (0xd65f_03c0, "ret", Return),
            (0xd65f_0bff, "retaa", CheckedReturn),
            (0xd63f_0060, "blr x3", IndirectCall),
            (0xd61f_0220, "br x17", Other),
            (0x1000_0040, "adr x0, .+8", Other),
            (0x5800_0040, "ldr x0, .+8", Other),
            (0xc85f_7c20, "ldxr x0, [x1]", Other),
            (0xd400_0001, "svc #0", Other),
            (SIGN, "paciasp", Other),
        ] {
            assert_eq!(Instruction::of(word), expected, "{text}");
        }
    }
}
