//! What stacks need to know of x86-64's instructions.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions};
pub use memtrace_common::dwarf::{Bytes, rule};
use memtrace_common::x86_64::{Rule, base};

/// Where the direct jumps in `code`, which starts at `address`, lead.
pub fn jump_targets(code: &[u8], address: u64) -> Vec<u64> {
    let instructions = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let jumps = instructions.filter(|it| it.is_jcc_short_or_near() || it.is_jmp_short_or_near());
    jumps.map(|jump| jump.near_branch_target()).collect()
}

/// `_init` has no unwind information, and older toolchains call constructors from it. The C library gives it its first and
/// last instructions, which move rsp by one word. These are the addresses between them, in a `.init` at `start`.
pub fn init_body(start: u64, len: u64) -> Range<u64> {
    start.saturating_add(5)..start.saturating_add(len).saturating_sub(1)
}

/// The rule there.
pub const IN_INIT: Rule = Rule::new(base::SP, 16);
