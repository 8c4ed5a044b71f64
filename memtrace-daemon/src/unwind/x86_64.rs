//! What stacks need to know of x86-64's instructions.

use iced_x86::{Decoder, DecoderOptions};
pub use memtrace_common::dwarf::{Bytes, rule};

/// Where the direct jumps in `code`, which starts at `address`, lead.
pub fn jump_targets(code: &[u8], address: u64) -> Vec<u64> {
    let instructions = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let jumps = instructions.filter(|it| it.is_jcc_short_or_near() || it.is_jmp_short_or_near());
    jumps.map(|jump| jump.near_branch_target()).collect()
}
