//! x86-64.
//!
//! The kernel emulates a few instructions and single-steps all others, which costs a second trap: over ten times
//! as much in a virtual machine. So a probe goes on the first emulated instruction at which the call can still
//! be read as it was at the entry.

use std::ops::Range;

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register,
};
use memtrace_common::{
    arch::{Rule, base},
    site::{NO_ARGUMENT, Site, role},
};
use object::{Architecture, Object, ObjectSection, elf::EM_386};

use super::shared::{FaultHook, Jump, Platforms};

pub const ARCHITECTURE: Architecture = Architecture::X86_64;

/// Where Debian and its kin keep libraries.
pub const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/lib/x86_64-linux-gnu"];

pub const PLATFORMS: Platforms = Platforms {
    names: &["x86_64", "haswell", "xeon_phi"],
    names_32: &["i686", "i586"],
    header_32: (EM_386, 0),
};

/// Before a system call's name, it gives that of its function in the kernel.
pub const SYSCALL_PREFIX: &str = "__x64_sys_";

/// The system call that a return probe makes, if it makes one.
pub const SYS_URETPROBE: Option<u32> = Some(335);

pub const FAULT_HOOK: FaultHook = FaultHook::Tracepoints(["page_fault_user", "page_fault_kernel"]);

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// How many traps a single step is worth. The debug exception that ends it leaves a virtual machine.
pub fn traps_per_step() -> u64 {
    let is_virtual = std::arch::x86_64::__cpuid(1).ecx >> 31 != 0;
    if is_virtual { 13 } else { 2 }
}

/// The rules for a file's code that has no unwind information, and is known all the same.
///
/// That is `_init`, from which older toolchains call constructors. The C library gives it its first and last instructions,
/// which move rsp by one word.
pub fn known_rules<'data>(file: &impl Object<'data>) -> Vec<(Range<u64>, Rule)> {
    let body = |start: u64, len| start.saturating_add(5)..start.saturating_add(len).saturating_sub(1);
    Vec::from_iter(
        file.section_by_name(".init").map(|it| (body(it.address(), it.size()), Rule::new(base::SP, 16))),
    )
}

/// Addresses are relative to the function's entry.
fn decode(code: &[u8]) -> Vec<Instruction> {
    Decoder::new(64, code, DecoderOptions::NONE).into_iter().collect()
}

fn is_emulated(instruction: &Instruction) -> bool {
    match instruction.code() {
        Code::Push_r64 => instruction.len() <= 2,
        Code::Nopd => instruction.len() == 1,
        _ => {
            instruction.is_jcc_short_or_near()
                || instruction.is_jmp_short_or_near()
                || instruction.is_call_near()
        }
    }
}

fn jump_target(instruction: &Instruction) -> Option<u64> {
    matches!(instruction.flow_control(), FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch)
        .then(|| instruction.near_branch_target())
}

/// Whether the pair is `test block, block; je`, which only `free(NULL)` takes.
fn skips_null(test: &Instruction, jump: &Instruction, is_block: impl Fn(Register) -> bool) -> bool {
    test.code() == Code::Test_rm64_r64
        && test.op0_register() == test.op1_register()
        && is_block(test.op0_register())
        && jump.mnemonic() == Mnemonic::Je
}

/// The offset of the cheap place to probe the function `code`, if it has one, and how to read the call there.
pub fn cheap_site(code: &[u8], site: Site) -> Option<(u64, Site)> {
    let instructions = decode(code);
    let index_of = |register| ARGUMENTS.iter().position(|it| *it == register);
    // Which argument each of those registers holds.
    let mut holds = [0, 1, 2, 3, 4, 5].map(Some);
    let mut factory = InstructionInfoFactory::new();
    let mut best = None;
    for (index, instruction) in instructions.iter().enumerate() {
        let here = instruction.ip();
        let place = |argument| match argument {
            NO_ARGUMENT => Some(NO_ARGUMENT),
            _ => holds.iter().position(|it| *it == Some(argument)).map(|at| at as u8),
        };
        let [Some(size), Some(count), Some(block), Some(out)] =
            [site.size, site.count, site.block, site.out].map(place)
        else {
            break;
        };
        if here > 0 && instructions.iter().any(|other| jump_target(other) == Some(here)) {
            break;
        }
        if is_emulated(instruction) {
            best = Some((here, Site { size, count, block, out, ..site }));
            let is_block = |register| index_of(register).is_some_and(|at| holds[at] == Some(site.block));
            if index > 0
                && site.role == role::FREE
                && skips_null(&instructions[index - 1], instruction, is_block)
            {
                continue;
            }
            break;
        }
        let copies = matches!(instruction.code(), Code::Mov_rm64_r64 | Code::Mov_r64_rm64);
        let copied = index_of(instruction.op1_register()).filter(|_| copies).and_then(|from| holds[from]);
        let used = factory.info(instruction).used_registers().iter();
        let written = used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
        let mut spoils = instruction.flow_control() != FlowControl::Next;
        for register in written.map(|used| used.register().full_register()) {
            index_of(register).into_iter().for_each(|at| holds[at] = copied);
            // A return probe, and the test for a nested call, need the return address on top of the stack. A report
            // is read whole, and its stack is walked from the site.
            let is_reported =
                index_of(register).is_some() || matches!(register, Register::RBP | Register::RBX);
            spoils |= register == Register::RSP || (site.role == role::REPORT && is_reported);
        }
        if spoils {
            break;
        }
    }
    best
}

/// The offsets of the `ret`s of a function that calls nothing and leaves the stack alone. If it gets its blocks
/// by jumping to another function, only the calls that it refuses reach them.
pub fn refusals(code: &[u8]) -> Option<Vec<u64>> {
    let mut factory = InstructionInfoFactory::new();
    let uses_stack =
        decode(code).iter().filter(|it| it.flow_control() != FlowControl::Return).any(|instruction| {
            instruction.is_invalid()
                || factory
                    .info(instruction)
                    .used_registers()
                    .iter()
                    .any(|used| used.register() == Register::RSP)
        });
    returns(code).filter(|_| !uses_stack)
}

/// The offsets of a function's `ret`s. `None` if one can't be probed.
pub fn returns(code: &[u8]) -> Option<Vec<u64>> {
    // After what can't be decoded, we may be in the middle of an instruction.
    let instructions = decode(code).into_iter().take_while(|instruction| !instruction.is_invalid());
    Some(instructions.filter(|it| it.mnemonic() == Mnemonic::Ret).map(|it| it.ip()).collect())
}

/// The direct jumps that leave `code`, which starts at `address`.
pub fn jumps_out(code: &[u8], address: u64) -> Vec<Jump> {
    let jump = |instruction: &Instruction| {
        let target = jump_target(instruction).filter(|&target| target >= code.len() as u64)?;
        let conditional = instruction.flow_control() == FlowControl::ConditionalBranch;
        Some(Jump { from: address + instruction.ip(), target: address.wrapping_add(target), conditional })
    };
    decode(code).iter().filter_map(jump).collect()
}

/// If `code`, at `address`, starts as an entry of the procedure linkage table does: where its target is stored.
pub fn stub_slot(code: &[u8], address: u64) -> Option<u64> {
    let first = decode(code).into_iter().find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64)?;
    (first.flow_control() == FlowControl::IndirectBranch && first.is_ip_rel_memory_operand())
        .then(|| address.wrapping_add(first.ip_rel_memory_address()))
}

/// In bytes, of those that [`possible_calls`] finds.
pub const LONGEST_CALL: u64 = 6;

/// The addresses in `code`, which starts at `address`, whose bytes read as a call or a jump to one of `targets`, or
/// as a call through one of `slots`. Nothing is decoded, but other bytes will hardly ever have those 40 bits.
pub fn possible_calls(
    code: &[u8],
    address: u64,
    targets: &[u64],
    slots: &[u64],
) -> impl Iterator<Item = u64> {
    const CALL: u8 = 0xe8;
    const JUMP: u8 = 0xe9;
    const INDIRECT_CALL: [u8; 2] = [0xff, 0x15];
    let found = memchr::memchr3_iter(CALL, JUMP, INDIRECT_CALL[1], code).filter(move |&at| {
        let Some(distance) = code[at + 1..].first_chunk() else { return false };
        let target =
            address.wrapping_add(at as u64 + 5).wrapping_add_signed(i32::from_le_bytes(*distance).into());
        match code[at] {
            CALL | JUMP => targets.contains(&target),
            _ => code[..=at].ends_with(&INDIRECT_CALL) && slots.contains(&target),
        }
    });
    found.map(move |at| address.wrapping_add(at as u64))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::JEMALLOC;

    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const TEST_RDI: &[u8] = &[0x48, 0x85, 0xff];
    const JE_AWAY: &[u8] = &[0x74, 0x70];
    const PUSH_RBP: &[u8] = &[0x55];
    const MOV_EDI_EAX: &[u8] = &[0x89, 0xc7];
    const SUB_RSP: &[u8] = &[0x48, 0x83, 0xec, 0x18];
    const RET: &[u8] = &[0xc3];

    fn site(name: &str, code: &[&[u8]]) -> Option<u64> {
        let function = JEMALLOC.functions().find(|function| function.name == name).unwrap();
        cheap_site(&code.concat(), function.site).map(|(offset, _)| offset)
    }

    #[test]
    fn follows_an_argument_into_another_register() {
        let (mov_rsi_rdi, malloc): (&[u8], _) =
            (&[0x48, 0x89, 0xfe], JEMALLOC.functions().find(|it| it.name == "malloc"));
        let found = cheap_site(&[mov_rsi_rdi, MOV_EDI_EAX, PUSH_RBP].concat(), malloc.unwrap().site);
        assert_eq!(found.map(|(offset, site)| (offset, site.size)), Some((5, 1)));
        assert_eq!(site("calloc", &[mov_rsi_rdi, PUSH_RBP]), None);
    }

    #[test]
    fn passes_what_the_kernel_would_single_step() {
        assert_eq!(site("malloc", &[PUSH_RBP]), Some(0));
        assert_eq!(site("malloc", &[ENDBR64, PUSH_RBP]), Some(4));
    }

    #[test]
    fn passes_a_branch_only_for_free_of_null() {
        assert_eq!(site("free", &[ENDBR64, TEST_RDI, JE_AWAY, PUSH_RBP]), Some(9));
        assert_eq!(site("free", &[TEST_RDI, JE_AWAY, SUB_RSP, PUSH_RBP]), Some(3));
        assert_eq!(site("malloc", &[TEST_RDI, JE_AWAY, PUSH_RBP]), Some(3));
        assert_eq!(site("realloc", &[TEST_RDI, JE_AWAY, PUSH_RBP]), Some(3));
    }

    #[test]
    fn stops_once_an_argument_or_the_stack_has_changed() {
        assert_eq!(site("malloc", &[MOV_EDI_EAX, PUSH_RBP]), None);
        assert_eq!(site("memalign", &[MOV_EDI_EAX, PUSH_RBP]), Some(2));
        assert_eq!(site("malloc", &[SUB_RSP, PUSH_RBP]), None);
        assert_eq!(site("malloc", &[RET, PUSH_RBP]), None);
    }

    #[test]
    fn avoids_an_instruction_that_a_loop_comes_back_to() {
        let jump_back_to_push: &[u8] = &[0xeb, 0xfd];
        assert_eq!(site("malloc", &[ENDBR64, PUSH_RBP, jump_back_to_push]), None);
    }

    #[test]
    fn only_a_bare_wrapper_has_refusals() {
        let jump_away: &[u8] = &[0xeb, 0x70];
        assert_eq!(refusals(&[TEST_RDI, JE_AWAY, jump_away, RET].concat()), Some(vec![7]));
        assert_eq!(refusals(&[PUSH_RBP, jump_away, RET].concat()), None);
        assert_eq!(refusals(&[&[0xe8, 0, 0, 0, 0], RET].concat()), None);
    }
}
