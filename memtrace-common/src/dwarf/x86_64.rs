//! Rules on x86-64.

use gimli::{
    CfaRule, Encoding, Format, Operation, RegisterRule, UnwindContextStorage, UnwindExpression,
    UnwindSection, UnwindTableRow, Vendor, X86_64,
};

use super::row::{Bytes, slot};
use crate::arch::{base, x86_64::Rule};

pub const VENDOR: Vendor = Vendor::Default;

/// How many registers a row of ordinary code has rules for, at most.
pub const SAVED_REGISTERS: usize = 8;

const ENCODING: Encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };

/// Of the longest expression that a rule can stand for.
const MAX_OPERATIONS: usize = 9;

/// `None` if the row needs more than a rule can say. The stack then ends there, which is better than a guess.
pub fn rule<'a, S: UnwindContextStorage<usize>>(
    row: &UnwindTableRow<usize, S>,
    section: &impl UnwindSection<Bytes<'a>>,
    address: u64,
) -> Option<Rule> {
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
        CfaRule::Expression(expression) => frame_expression(expression, section, address)?,
    };
    let bp_slot = match row.register(X86_64::RBP) {
        Some(RegisterRule::Expression(expression)) if base == base::AT_BP => {
            let mut parser = expression.get(section).ok()?.operations(ENCODING);
            let first = parser.next().ok()?;
            let at_bp =
                matches!(first, Some(Operation::RegisterOffset { register: X86_64::RBP, offset: 0, .. }))
                    && parser.next().ok()?.is_none();
            at_bp.then_some(0)?
        }
        _ => slot(row, X86_64::RBP)?,
    };
    // Only the dynamic linker's resolver needs rbx, and none of what it calls saves rbx in an unusual way.
    let bx_slot = slot(row, X86_64::RBX).unwrap_or(0);
    Some(Rule { bp_slot, bx_slot, ..Rule::new(base, offset.try_into().ok()?) })
}

/// The expressions for the frame address that compilers, linkers and OpenSSL emit.
#[inline(never)]
fn frame_expression<'a>(
    expression: &UnwindExpression<usize>,
    section: &impl UnwindSection<Bytes<'a>>,
    address: u64,
) -> Option<(u8, i64)> {
    use Operation::{And, Deref, Ge, Plus, PlusConstant, RegisterOffset, Shl, UnsignedConstant};
    let mut parser = expression.get(section).ok()?.operations(ENCODING);
    let mut operations = [Operation::Nop; MAX_OPERATIONS];
    let mut len = 0;
    while let Some(operation) = parser.next().ok()? {
        *operations.get_mut(len)? = operation;
        len += 1;
    }
    match operations[..len] {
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
