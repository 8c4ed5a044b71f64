//! aarch64.
//!
//! A single step costs little more than a trap here, so a probe goes on a function's first instruction. A return probe
//! has to be there anyway, before the function signs or saves its return address.

use std::ops::Range;

use memtrace_common::{
    arch::{
        Rule, base,
        instruction::{Instruction, LANDING_PAD, LEN, words},
    },
    site::Site,
};
use object::{
    Architecture, Object, ObjectSection, ObjectSymbol,
    elf::{EF_ARM_EABI_VER5, EM_ARM},
};

use super::shared::{FaultHook, Jump, Platforms};

pub const ARCHITECTURE: Architecture = Architecture::Aarch64;

/// Where Debian and its kin keep libraries.
pub const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib/aarch64-linux-gnu", "/lib/aarch64-linux-gnu"];

pub const PLATFORMS: Platforms =
    Platforms { names: &["aarch64"], names_32: &["v8l"], header_32: (EM_ARM, EF_ARM_EABI_VER5) };

/// Before a system call's name, it gives that of its function in the kernel.
pub const SYSCALL_PREFIX: &str = "__arm64_sys_";

/// The system call that a return probe makes, if it makes one.
pub const SYS_URETPROBE: Option<u32> = None;

pub const FAULT_HOOK: FaultHook = FaultHook::Function("handle_mm_fault");

/// How many traps a single step is worth.
pub fn traps_per_step() -> u64 {
    1
}

/// The rules for a file's code that has no unwind information, and is known all the same.
///
/// - `_init`, from which older toolchains call constructors. The C library gives it a frame record, and two instructions at
///   each end.
/// - The procedure linkage table, after the first entry. The others leave the stack alone.
/// - What signal handlers return to, in the vDSO, with the instruction before it.
pub fn known_rules<'data>(file: &impl Object<'data>) -> Vec<(Range<u64>, Rule)> {
    let body = |start: u64, len| start.saturating_add(2 * LEN)..start.saturating_add(len).saturating_sub(LEN);
    let in_init = Rule { bp_slot: 2, ..Rule::new(base::SP, 16) };
    let init = file.section_by_name(".init").map(|it| (body(it.address(), it.size()), in_init));
    let entries = |start: u64, len| start.saturating_add(8 * LEN)..start.saturating_add(len);
    let stubs = file.section_by_name(".plt").map(|it| (entries(it.address(), it.size()), Rule::AT_ENTRY));
    let mut symbols = file.dynamic_symbols().take(MAX_VDSO_SYMBOLS);
    let signal = symbols.find(|it| it.name() == Ok("__kernel_rt_sigreturn")).map(|it| {
        (it.address().saturating_sub(LEN)..it.address().saturating_add(2 * LEN), Rule::new(base::SIGNAL, 0))
    });
    init.into_iter().chain(stubs).chain(signal).collect()
}

const MAX_VDSO_SYMBOLS: usize = 32;

fn decode(code: &[u8], address: u64) -> impl Iterator<Item = (u64, Instruction)> {
    words(code, address).map(|(address, word)| (address, Instruction::of(word)))
}

/// The offset of the cheap place to probe the function `code`, if it has one, and how to read the call there.
pub fn cheap_site(code: &[u8], site: Site) -> Option<(u64, Site)> {
    use Instruction::{Branch, Jump, PageAddress, Return};
    matches!(decode(code, 0).next()?.1, Branch(..) | Jump(_) | PageAddress(..) | Return).then_some((0, site))
}

/// The offsets of the `ret`s of a function that calls nothing. If it gets its blocks by jumping to another function, only
/// the calls that it refuses reach them.
pub fn refusals(code: &[u8]) -> Option<Vec<u64>> {
    let calls = decode(code, 0).any(|(_, it)| matches!(it, Instruction::Call(_) | Instruction::IndirectCall));
    returns(code).filter(|_| !calls)
}

/// The offsets of a function's `ret`s. `None` if one can't be probed.
pub fn returns(code: &[u8]) -> Option<Vec<u64>> {
    let offset = |(offset, instruction)| match instruction {
        Instruction::Return => Some(Some(offset)),
        Instruction::CheckedReturn => Some(None),
        _ => None,
    };
    decode(code, 0).filter_map(offset).collect()
}

/// The direct jumps that leave `code`, which starts at `address`.
pub fn jumps_out(code: &[u8], address: u64) -> Vec<Jump> {
    let jump = |(from, instruction): (u64, _)| match instruction {
        Instruction::Jump(by) => {
            Some(Jump { from, target: from.wrapping_add_signed(by), conditional: false })
        }
        Instruction::Branch(by, _) => {
            Some(Jump { from, target: from.wrapping_add_signed(by), conditional: true })
        }
        _ => None,
    };
    let leaves = |jump: &Jump| jump.target.wrapping_sub(address) >= code.len() as u64;
    decode(code, address).filter_map(jump).filter(leaves).collect()
}

/// If `code`, at `address`, starts as an entry of the procedure linkage table does: where its target is stored.
pub fn stub_slot(code: &[u8], address: u64) -> Option<u64> {
    /// `ldr x17, [x16, #offset]`, without its offset in words.
    const LOAD: u32 = 0xf940_0211;
    const OFFSET: u32 = 0xfff << 10;
    let mut words = words(code, address).skip_while(|&(_, word)| word == LANDING_PAD);
    let ((at, first), (_, load)) = words.next().zip(words.next())?;
    let Instruction::PageAddress(page, 16) = Instruction::of(first) else { return None };
    let in_page = 8 * ((load & OFFSET) >> 10);
    (load & !OFFSET == LOAD).then(|| (at & !0xfff).wrapping_add_signed(page).wrapping_add(in_page.into()))
}

/// In bytes, of those that [`possible_calls`] finds.
pub const LONGEST_CALL: u64 = LEN;

/// The addresses in `code`, which starts at `address`, whose bytes read as a call or a jump to one of `targets`. Compilers
/// make no calls through slots here, unless they are told to.
pub fn possible_calls(
    code: &[u8],
    address: u64,
    targets: &[u64],
    _slots: &[u64],
) -> impl Iterator<Item = u64> {
    decode(code, address).filter_map(|(at, instruction)| match instruction {
        Instruction::Call(by) | Instruction::Jump(by) => {
            targets.contains(&at.wrapping_add_signed(by)).then_some(at)
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CBZ_PLUS_8: u32 = 0xb400_0040;
    const B_PLUS_64: u32 = 0x1400_0010;
    const BL_PLUS_64: u32 = 0x9400_0010;
    const RET: u32 = 0xd65f_03c0;
    const RETAA: u32 = 0xd65f_0bff;

    fn code(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    #[test]
    fn only_a_bare_wrapper_has_refusals() {
        assert_eq!(refusals(&code(&[CBZ_PLUS_8, B_PLUS_64, RET])), Some(vec![8]));
        assert_eq!(refusals(&code(&[BL_PLUS_64, RET])), None);
    }

    #[test]
    fn a_function_with_a_return_that_cannot_be_probed_has_none() {
        assert_eq!([returns(&code(&[RET, RET])), returns(&code(&[RET, RETAA]))], [Some(vec![0, 4]), None]);
    }

    #[test]
    fn finds_the_jumps_that_leave_and_the_calls_of_a_target() {
        let code = code(&[CBZ_PLUS_8, B_PLUS_64, BL_PLUS_64, CBZ_PLUS_8]);
        let jumps =
            Vec::from_iter(jumps_out(&code, 1000).iter().map(|it| (it.from, it.target, it.conditional)));
        assert_eq!(jumps, [(1004, 1068, false), (1012, 1020, true)]);
        assert_eq!(Vec::from_iter(possible_calls(&code, 1000, &[1008, 1072], &[])), [1008]);
    }

    #[test]
    fn finds_the_slot_of_an_entry_in_the_linkage_table() {
        // adrp x16, .+4096; ldr x17, [x16, #24]
        let entry = [0xb000_0010, 0xf940_0e11];
        assert_eq!(stub_slot(&code(&entry), 0x2010), Some(0x3018));
        assert_eq!(stub_slot(&code(&[LANDING_PAD, entry[0], entry[1]]), 0x2ffc), Some(0x4018));
        assert_eq!(stub_slot(&code(&[entry[0], RET]), 0x2010), None);
    }
}
