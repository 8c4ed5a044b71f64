//! How the rows of `.eh_frame` and `.debug_frame` become the small rules of [`arch`](crate::arch). This allocates nothing,
//! since the recorder runs it inside malloc.

#[cfg(any(test, target_arch = "aarch64"))]
mod aarch64;
mod row;
#[cfg(not(target_arch = "aarch64"))]
mod x86_64;

use gimli::{DebugFrame, EhFrame, LittleEndian};

#[cfg(target_arch = "aarch64")]
use self::aarch64 as native;
#[cfg(not(target_arch = "aarch64"))]
use self::x86_64 as native;
pub use self::{
    native::{SAVED_REGISTERS, rule},
    row::Bytes,
};
use crate::arch::{Rule, base};

/// The dynamic linker's entry code, which runs libraries' constructors, has no unwind information and is no
/// longer than this.
const ENTRY_CODE_LEN: u64 = 128;

/// The rule for code with no unwind information, in a file with this entry point.
pub fn rule_without_row(address: u64, entry_point: u64) -> Rule {
    let at_entry = entry_point != 0 && address.wrapping_sub(entry_point) < ENTRY_CODE_LEN;
    Rule::new(if at_entry { base::OUTERMOST } else { base::FRAME_POINTER }, 0)
}

/// An `.eh_frame` for this processor.
pub fn eh_frame(bytes: &[u8]) -> EhFrame<Bytes<'_>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_vendor(native::VENDOR);
    section
}

/// A `.debug_frame` for this processor.
pub fn debug_frame(bytes: &[u8]) -> DebugFrame<Bytes<'_>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_vendor(native::VENDOR);
    section.set_address_size(8);
    section
}
