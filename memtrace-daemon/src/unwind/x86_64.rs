//! What stacks need to know of x86-64: how its DWARF rows become the kernel's small rules, and its jumps.

use gimli::{
    CfaRule, EhFrame, Encoding, Format, Operation, Register, RegisterRule, UnwindExpression, UnwindTableRow,
    X86_64,
};
use iced_x86::{Decoder, DecoderOptions};
use memtrace_common::x86_64::{Rule, base};

pub type Bytes<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

/// `None` if the row needs more than a rule can say. The stack then ends there, which is better than a guess.
pub fn rule(row: &UnwindTableRow<usize>, section: &EhFrame<Bytes>, address: u64) -> Option<Rule> {
    match row.register(X86_64::RA)? {
        RegisterRule::Undefined => return Some(Rule::new(base::OUTERMOST, 0)),
        RegisterRule::Offset(-8) => {}
        _ => return None,
    }
    let (base, offset) = match row.cfa() {
        CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => (base::SP, *offset),
        CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => (base::BP, *offset),
        CfaRule::RegisterAndOffset { register: X86_64::RBX, offset } => (base::BX, *offset),
        CfaRule::RegisterAndOffset { .. } => return None,
        CfaRule::Expression(expression) => frame_expression(&operations(expression, section)?, address)?,
    };
    let bp_slot = match row.register(X86_64::RBP) {
        Some(RegisterRule::Expression(expression)) if base == base::AT_BP => {
            let at_bp = matches!(
                operations(&expression, section)?[..],
                [Operation::RegisterOffset { register: X86_64::RBP, offset: 0, .. }]
            );
            at_bp.then_some(0)?
        }
        _ => slot(row, X86_64::RBP)?,
    };
    // Only the dynamic linker's resolver needs rbx, and none of what it calls saves rbx in an unusual way.
    let bx_slot = slot(row, X86_64::RBX).unwrap_or(0);
    Some(Rule { bp_slot, bx_slot, ..Rule::new(base, offset.try_into().ok()?) })
}

fn slot(row: &UnwindTableRow<usize>, register: Register) -> Option<u8> {
    match row.register(register) {
        None | Some(RegisterRule::Undefined | RegisterRule::SameValue) => Some(0),
        Some(RegisterRule::Offset(offset)) if offset < 0 && offset % 8 == 0 => (offset / -8).try_into().ok(),
        _ => None,
    }
}

fn operations<'a>(
    expression: &UnwindExpression<usize>,
    section: &EhFrame<Bytes<'a>>,
) -> Option<Vec<Operation<Bytes<'a>>>> {
    let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
    let mut parser = expression.get(section).ok()?.operations(encoding);
    let mut operations = Vec::new();
    while let Some(operation) = parser.next().ok()? {
        operations.push(operation);
    }
    Some(operations)
}

/// The expressions for the frame address that compilers, linkers and OpenSSL emit.
fn frame_expression(operations: &[Operation<Bytes>], address: u64) -> Option<(u8, i64)> {
    use Operation::{And, Deref, Ge, Plus, PlusConstant, RegisterOffset, Shl, UnsignedConstant};
    match *operations {
        [RegisterOffset { register: X86_64::RBP, offset, .. }, Deref { size: 8, .. }] => {
            Some((base::AT_BP, offset))
        }
        [
            RegisterOffset { register: X86_64::RSP, offset, .. },
            Deref { size: 8, .. },
            PlusConstant { value: 8 },
        ] => Some((base::AT_SP, offset)),
        // An entry of the procedure linkage table, which has pushed a word once it is past a certain byte.
        [
            RegisterOffset { register: X86_64::RSP, offset, .. },
            RegisterOffset { register: X86_64::RA, offset: 0, .. },
            UnsignedConstant { value: 15 },
            And,
            UnsignedConstant { value: pushed_from },
            Ge,
            UnsignedConstant { value: 3 },
            Shl,
            Plus,
        ] => Some((base::SP, offset.checked_add(if address % 16 >= pushed_from { 8 } else { 0 })?)),
        _ => None,
    }
}

/// Where the direct jumps in `code`, which starts at `address`, lead.
pub fn jump_targets(code: &[u8], address: u64) -> Vec<u64> {
    let instructions = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let jumps = instructions.filter(|it| it.is_jcc_short_or_near() || it.is_jmp_short_or_near());
    jumps.map(|jump| jump.near_branch_target()).collect()
}
