//! Copying a function's first instructions, so that it can be entered behind its probe.
//!
//! The daemon puts a probe on a function's first instruction, or else on its first push, jump or call; for `free`, a test
//! for null can come before that.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Instruction, Opcode, Operand, RegSpec};

/// How much of a function is looked at, and the room for its copy.
pub const PROLOGUE_LEN: usize = 240;

/// With the jump back.
pub const STUB_LEN: usize = 256;

/// Conditional jumps that can come up to and including a probe.
const BRANCHES: usize = 2;

/// What becomes of an instruction.
enum Step {
    /// It is copied. If it has an offset from rip, that is at this byte.
    Copy(Option<usize>),
    /// It is copied, and is the last.
    Push,
    /// A jump on this condition, by this many bytes.
    Branch(u8, i64),
    Jump(i64),
    /// It has to run in its own place.
    Stay,
}

fn classify(instruction: &Instruction, bytes: &[u8]) -> Step {
    let wide = |offset: [u8; 4]| i64::from(i32::from_le_bytes(offset));
    match *bytes {
        [0x50..=0x57] | [0x41, 0x50..=0x57] => return Step::Push,
        [opcode @ 0x70..=0x7f, offset] => return Step::Branch(opcode & 15, (offset as i8).into()),
        [0x0f, opcode @ 0x80..=0x8f, a, b, c, d] => return Step::Branch(opcode & 15, wide([a, b, c, d])),
        [0xeb, offset] => return Step::Jump((offset as i8).into()),
        [0xe9, a, b, c, d] => return Step::Jump(wide([a, b, c, d])),
        _ => {}
    }
    use Opcode::{
        ADD, AND, BSF, BSR, CMP, DEC, ENDBR64, IMUL, INC, LEA, MOV, MOVSX, MOVSXD, MOVZX, MUL, NEG, NOP, NOT,
        OR, SAR, SHL, SHR, SUB, TEST, XOR,
    };
    let is_plain = matches!(
        instruction.opcode(),
        ADD | AND
            | BSF
            | BSR
            | CMP
            | DEC
            | ENDBR64
            | IMUL
            | INC
            | LEA
            | MOV
            | MOVSX
            | MOVSXD
            | MOVZX
            | MUL
            | NEG
            | NOP
            | NOT
            | OR
            | SAR
            | SHL
            | SHR
            | SUB
            | TEST
            | XOR
    );
    let mut from_rip = None;
    for index in 0..instruction.operand_count() {
        match instruction.operand(index) {
            Operand::Disp { base: RegSpec::RIP, disp } => from_rip = Some(disp),
            Operand::MemDeref { base: RegSpec::RIP } => from_rip = Some(0),
            // The stub's unwind information says that the return address is on top of the stack.
            Operand::Register { reg } if index == 0 && reg == RegSpec::rsp() => return Step::Stay,
            _ => {}
        }
    }
    let Some(offset) = from_rip else { return if is_plain { Step::Copy(None) } else { Step::Stay } };
    // The decoder doesn't say where the offset is. It follows a ModRM byte that names rip.
    let holds_offset =
        |&at: &usize| bytes[at - 1] & 0xc7 == 5 && bytes[at..].starts_with(&offset.to_le_bytes());
    let mut places = (2..bytes.len()).filter(holds_offset);
    match (places.next(), places.next()) {
        (Some(at), None) if is_plain => Step::Copy(Some(at)),
        _ => Step::Stay,
    }
}

/// Writes code that will be at `address`, or only measures it.
struct Writer<'a> {
    out: &'a mut [u8; STUB_LEN],
    address: u64,
    at: usize,
}

impl Writer<'_> {
    fn put(&mut self, bytes: &[u8]) -> Option<()> {
        self.out.get_mut(self.at..self.at + bytes.len())?.copy_from_slice(bytes);
        self.at += bytes.len();
        Some(())
    }

    /// Makes the four bytes at `field`, in the instruction that was put last, lead to `target`.
    fn aim(&mut self, field: usize, target: u64) -> Option<()> {
        let offset = i32::try_from(target.wrapping_sub(self.address + self.at as u64) as i64).ok()?;
        self.out.get_mut(field..field + 4)?.copy_from_slice(&offset.to_le_bytes());
        Some(())
    }

    fn jump(&mut self, opcode: &[u8], target: u64) -> Option<()> {
        self.put(opcode)?;
        self.put(&[0; 4])?;
        self.aim(self.at - 4, target)
    }

    /// Returns where the instructions end that run with the return address on top of the stack.
    fn copy(&mut self, code: &[u8], from: u64) -> Option<usize> {
        let decoder = InstDecoder::default();
        let mut done = 0;
        let mut branches = 0;
        let mut has_pushed = false;
        while branches < BRANCHES && !has_pushed {
            let Ok(instruction) = decoder.decode_slice(code.get(done..)?) else { break };
            let bytes = code.get(done..done + instruction.len().to_const() as usize)?;
            let next = from + (done + bytes.len()) as u64;
            match classify(&instruction, bytes) {
                Step::Copy(None) => self.put(bytes)?,
                Step::Copy(Some(at)) => {
                    let offset = i32::from_le_bytes(*bytes.get(at..)?.first_chunk()?);
                    self.put(bytes)?;
                    self.aim(self.at - bytes.len() + at, next.wrapping_add_signed(offset.into()))?;
                }
                Step::Push => has_pushed = self.put(bytes).map(|()| true)?,
                Step::Branch(condition, offset) => {
                    self.jump(&[0x0f, 0x80 | condition], next.wrapping_add_signed(offset))?;
                    branches += 1;
                }
                Step::Jump(offset) => {
                    return self.jump(&[0xe9], next.wrapping_add_signed(offset)).map(|()| self.at);
                }
                Step::Stay => break,
            }
            done += bytes.len();
        }
        let end = self.at;
        (done > 0).then_some(())?;
        self.jump(&[0xe9], from + done as u64)?;
        Some(if has_pushed { end } else { self.at })
    }
}

/// Writes a stub that does what the function at `from` does, whose `code` is as its file has it. `stub` will be at `address`.
/// Returns where the stub begins. `None` if not even the first instruction can be moved, or the two are too far apart.
pub fn relocate(code: &[u8], from: u64, stub: &mut [u8; STUB_LEN], address: u64) -> Option<u64> {
    let mut writer = Writer { out: stub, address, at: 0 };
    let start = PROLOGUE_LEN.checked_sub(writer.copy(code, from)?)?;
    writer.at = start;
    writer.copy(code, from)?;
    Some(address + start as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FROM: u64 = 0x7000_1000;
    const STUB: u64 = 0x7000_0000;

    /// The stub's bytes from its start, and that start.
    fn stub(code: &[u8]) -> Option<(Vec<u8>, u64)> {
        let mut out = [0; STUB_LEN];
        let start = relocate(code, FROM, &mut out, STUB)?;
        Some((out[(start - STUB) as usize..].to_vec(), start))
    }

    /// Where the offset that ends at `end` leads, in an instruction that ends `after` bytes later.
    fn target((bytes, start): &(Vec<u8>, u64), end: usize, after: usize) -> u64 {
        let offset = i32::from_le_bytes(bytes[end - 4..end].try_into().unwrap());
        (start + (end + after) as u64).wrapping_add_signed(offset.into())
    }

    #[test]
    fn a_push_ends_where_the_unwind_information_says() {
        let stub = stub(&[0x41, 0x54, 0x55]).unwrap();
        assert_eq!((&stub.0[..3], stub.1 + 2), (&[0x41, 0x54, 0xe9][..], STUB + PROLOGUE_LEN as u64));
        assert_eq!(target(&stub, 7, 0), FROM + 2);
    }

    #[test]
    fn a_test_for_null_is_passed_and_keeps_its_target() {
        // test rdi, rdi; je +0x10; push rbp
        let stub = stub(&[0x48, 0x85, 0xff, 0x74, 0x10, 0x55, 0x53]).unwrap();
        assert_eq!([&stub.0[..5], &stub.0[9..11]], [&[0x48, 0x85, 0xff, 0x0f, 0x84][..], &[0x55, 0xe9]]);
        assert_eq!([target(&stub, 9, 0), target(&stub, 15, 0)], [FROM + 0x15, FROM + 6]);
    }

    #[test]
    fn an_offset_from_rip_keeps_its_target_even_before_an_immediate() {
        // cmp byte [rip + 0x140201], 0; jmp -0x20
        let stub = stub(&[0x80, 0x3d, 0x01, 0x02, 0x14, 0x00, 0x00, 0xeb, 0xe0]).unwrap();
        assert_eq!([target(&stub, 6, 1), target(&stub, 12, 0)], [FROM + 7 + 0x14_0201, FROM + 9 - 0x20]);
    }

    #[test]
    fn a_call_or_a_change_of_rsp_stays_in_its_place() {
        let stub_before_call = stub(&[0x48, 0x89, 0xfe, 0xe8, 0, 0, 0, 0]).unwrap();
        assert_eq!(target(&stub_before_call, 8, 0), FROM + 3);
        assert_eq!(
            [stub(&[0x48, 0x83, 0xec, 0x08]), stub(&[0xc3]), stub(&[0xff, 0x25, 1, 0, 0, 0])],
            [None, None, None]
        );
    }

    #[test]
    fn a_function_that_is_too_far_away_gets_no_stub() {
        assert_eq!(relocate(&[0x55], 1 << 40, &mut [0; STUB_LEN], STUB), None);
    }
}
