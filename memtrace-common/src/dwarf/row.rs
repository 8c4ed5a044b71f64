//! Reading a row of unwind information.

use gimli::{Register, RegisterRule, UnwindContextStorage, UnwindTableRow};

/// The contents of a section.
pub type Bytes<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

/// How many words below the frame address a register is saved; 0 if it is not. `None` if it is anywhere else.
pub fn slot<T: TryFrom<i64>, S: UnwindContextStorage<usize>>(
    row: &UnwindTableRow<usize, S>,
    register: Register,
) -> Option<T> {
    let words = match row.register(register) {
        None | Some(RegisterRule::Undefined | RegisterRule::SameValue) => 0,
        Some(RegisterRule::Offset(offset)) if offset < 0 && offset % 8 == 0 => offset / -8,
        _ => return None,
    };
    words.try_into().ok()
}
