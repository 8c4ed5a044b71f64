//! Rules on aarch64.

use gimli::{AArch64, CfaRule, RegisterRule, UnwindContextStorage, UnwindSection, UnwindTableRow, Vendor};

use super::row::{Bytes, slot};
use crate::arch::{aarch64::Rule, base};

/// It has an instruction of its own, for signed return addresses.
pub const VENDOR: Vendor = Vendor::AArch64;

/// How many registers a row of ordinary code has rules for, at most: x19 to x30, v8 to v15, and whether x30 is signed.
pub const SAVED_REGISTERS: usize = 21;

/// `None` if the row needs more than a rule can say. The stack then ends there, which is better than a guess.
pub fn rule<'a, S: UnwindContextStorage<usize>>(
    row: &UnwindTableRow<usize, S>,
    _section: &impl UnwindSection<Bytes<'a>>,
    _address: u64,
) -> Option<Rule> {
    if let Some(RegisterRule::Undefined) = row.register(AArch64::X30) {
        return Some(Rule::new(base::OUTERMOST, 0));
    }
    let (base, offset) = match row.cfa() {
        CfaRule::RegisterAndOffset { register: AArch64::SP, offset } => (base::SP, *offset),
        CfaRule::RegisterAndOffset { register: AArch64::X29, offset } => (base::BP, *offset),
        _ => return None,
    };
    let bp_slot = slot(row, AArch64::X29)?;
    let (lr_slot, offset) = match row.register(AArch64::X30) {
        // The dynamic linker's resolver doesn't count the two words that the procedure linkage table has pushed.
        Some(RegisterRule::Offset(8)) if bp_slot == 0 => (1, offset.checked_add(16)?),
        _ => (slot(row, AArch64::X30)?, offset),
    };
    let rule = Rule { lr_slot, bp_slot, ..Rule::new(base, offset.try_into().ok()?) };
    (Rule::from_bits(rule.to_bits()) == rule).then_some(rule)
}

#[cfg(test)]
mod tests {
    use gimli::{BaseAddresses, EhFrame, LittleEndian, Register, RegisterRule, UnwindContext};

    use super::*;

    /// As much room as the recorder has.
    struct Storage;

    impl UnwindContextStorage<usize> for Storage {
        type Rules = [(Register, RegisterRule<usize>); SAVED_REGISTERS];
        type Stack = [UnwindTableRow<usize, Self>; 4];
    }

    /// The rule after these instructions of DWARF's.
    fn rule_after(instructions: &[u8]) -> Option<Rule> {
        // Offsets count in units of -8, and the frame address starts as sp.
        const COMMON: [u8; 16] = [12, 0, 0, 0, 0, 0, 0, 0, 1, 0, 4, 0x78, 30, 0x0c, 31, 0];
        let len = 20 + instructions.len() as u32;
        let function =
            [&len.to_le_bytes()[..], &20u32.to_le_bytes(), &0u64.to_le_bytes(), &4u64.to_le_bytes()];
        let bytes = [&COMMON[..], &function.concat(), instructions].concat();
        let mut section = EhFrame::new(&bytes, LittleEndian);
        section.set_vendor(VENDOR);
        let mut context = UnwindContext::<_, Storage>::new_in();
        let bases = BaseAddresses::default();
        let row = section.unwind_info_for_address(&bases, &mut context, 0, EhFrame::cie_from_offset);
        rule(row.unwrap(), &section, 0)
    }

    #[test]
    fn a_leaf_keeps_its_return_address_in_the_register_and_a_threads_start_has_none() {
        assert_eq!(rule_after(&[]), Some(Rule { lr_slot: 0, ..Rule::new(base::SP, 0) }));
        assert_eq!(rule_after(&[0x07, 30]), Some(Rule::new(base::OUTERMOST, 0)));
    }

    #[test]
    fn a_signed_frame_that_saves_every_register_has_a_rule() {
        let mut instructions = vec![0x2d, 0x0e, 0xa0, 0x01, 0x80 | 29, 20, 0x80 | 30, 19];
        instructions.extend((19..=28).flat_map(|register| [0x80 | register, 37 - register]));
        instructions.extend((72..=79).flat_map(|register| [0x05, register, 80 - register]));
        assert_eq!(
            rule_after(&instructions),
            Some(Rule { lr_slot: 19, bp_slot: 20, ..Rule::new(base::SP, 160) })
        );
    }

    #[test]
    fn the_resolvers_frame_has_what_the_linkage_table_has_pushed() {
        assert_eq!(rule_after(&[0x11, 30, 0x7f, 0x0e, 0xd0, 0x01]), Some(Rule::new(base::SP, 224)));
    }

    #[test]
    fn a_frame_that_is_too_large_or_based_on_another_register_has_no_rule() {
        assert_eq!([rule_after(&[0x0e, 0x80, 0x80, 0x80, 0x08]), rule_after(&[0x0d, 17])], [None; 2]);
    }
}
