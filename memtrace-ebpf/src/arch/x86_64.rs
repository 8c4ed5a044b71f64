//! x86-64.

use core::mem::offset_of;

use aya_ebpf::{
    bindings::pt_regs,
    helpers::{bpf_get_current_task_btf, bpf_task_pt_regs},
    macros::raw_tracepoint,
    programs::RawTracePointContext,
};
use memtrace_common::arch::{Registers, Rule, base};

use crate::{
    fault::{self, Fault},
    kernel::{current_task, field, read, trampoline, untyped},
    user::user_word,
    window::Window,
};

/// The logarithm of the size of the kernel's pages.
#[inline(always)]
pub fn page_shift() -> u32 {
    12
}

/// The addresses by which the running thread's control block is known.
pub type ThreadAddresses = [u64; 1];

#[inline(always)]
pub fn thread_addresses() -> ThreadAddresses {
    [field!(current_task(), task_thread_pointer)]
}

/// This is also attached to the faults that the kernel takes for a process, as when `read` fills a new buffer. Interrupts
/// are off, so it is never preempted.
#[raw_tracepoint(tracepoint = "page_fault_user")]
fn page_faulted(context: RawTracePointContext) -> u32 {
    // The bits are those of the processor's error code.
    fault::remember(Fault { address: context.arg(0), error: context.arg(2) })
}

/// Whether the open call at `slot` is still under way, as far as the stack shows, at the entry of a later one. It is if its
/// return address, which may be the trampoline's, is still there.
#[inline(always)]
pub fn is_under_way(_: ProbeRegisters, _: &mut Window, slot: u64, return_address: u64) -> bool {
    user_word(slot).is_some_and(|found| found != 0 && (found == return_address || found == trampoline()))
}

/// The same for a call of the recorder's, given where its return address is.
#[inline(always)]
pub fn is_in_recorder(_: ProbeRegisters, _: &mut Window, saved_at: u64, return_address: u64) -> bool {
    user_word(saved_at) == Some(return_address)
}

/// The registers at a probe.
#[derive(Clone, Copy)]
pub struct ProbeRegisters(pub *mut pt_regs);

/// Volatile, because the verifier allows no arithmetic on the context, which merged loads would need.
macro_rules! register {
    ($probed:expr, $name:ident) => {
        // SAFETY: the pointer is the program's context.
        unsafe { core::ptr::read_volatile(&raw const (*$probed.0).$name) }
    };
}

impl ProbeRegisters {
    #[inline(always)]
    pub fn address(self) -> u64 {
        register!(self, rip)
    }

    #[inline(always)]
    pub fn result(self) -> u64 {
        register!(self, rax)
    }

    /// At a function's entry or at its `ret`: where its return address is.
    #[inline(always)]
    pub fn return_slot(self) -> u64 {
        register!(self, rsp)
    }

    /// At the same places: its return address. This and the next two are given the slot, because the compiler would keep a pointer
    /// into the context for a second read, which older verifiers refuse.
    #[inline(always)]
    pub fn return_address(self, slot: u64) -> Option<u64> {
        user_word(slot)
    }

    /// At a function's entry: a pair of words that follows six other arguments.
    #[inline(always)]
    pub fn seventh_argument(self, slot: u64) -> [u64; 2] {
        [user_word(slot + 8).unwrap_or(0), user_word(slot + 16).unwrap_or(0)]
    }

    /// At a function's entry: the address of its second argument, a structure of more than two words.
    #[inline(always)]
    pub fn large_argument(self, slot: u64) -> u64 {
        slot + 8
    }

    /// After a function's return: where its return address was.
    #[inline(always)]
    pub fn returned_slot(self) -> u64 {
        register!(self, rsp).wrapping_sub(8)
    }

    #[inline(always)]
    pub fn save_arguments(self, arguments: &mut [u64; 8]) {
        arguments[0] = register!(self, rdi);
        arguments[1] = register!(self, rsi);
        arguments[2] = register!(self, rdx);
        arguments[3] = register!(self, rcx);
        arguments[4] = register!(self, r8);
        arguments[5] = register!(self, r9);
    }

    /// The caller's frame, given where the return address is and what it is. The function must not yet have
    /// changed the registers that it has to preserve, or must have restored them.
    #[inline(always)]
    pub fn caller(self, slot: u64, return_address: u64) -> Registers {
        Registers {
            pc: return_address.wrapping_sub(1),
            sp: slot.wrapping_add(8),
            bp: register!(self, rbp),
            bx: register!(self, rbx),
            guesses: 0,
        }
    }
}

/// The numbers of system calls.
pub mod syscall {
    /// The thread has entered the kernel by a fault or an interrupt.
    pub const NONE: u64 = u64::MAX;
    pub const MMAP: u64 = 9;
    pub const MPROTECT: u64 = 10;
    pub const MUNMAP: u64 = 11;
    pub const BRK: u64 = 12;
    pub const MREMAP: u64 = 25;
    pub const MADVISE: u64 = 28;
    pub const SHMAT: u64 = 30;
    pub const EXECVE: u64 = 59;
    pub const SHMDT: u64 = 67;
    pub const EXIT_GROUP: u64 = 231;
    pub const EXECVEAT: u64 = 322;
    pub const PKEY_MPROTECT: u64 = 329;
}

/// The address of the registers that the kernel saved when a system call or a fault began.
#[derive(Clone, Copy)]
pub struct Syscall(pub u64);

impl Syscall {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helpers have no conditions.
        Self(untyped(unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) } as u64))
    }

    /// The number of the running thread's call. This runs at every system call on the machine, so it reads the
    /// register in place and not through a copy.
    #[inline(always)]
    pub fn current_number() -> u64 {
        // SAFETY: the helpers have no conditions, and the verifier knows the type that they point to.
        unsafe { (*(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const pt_regs)).orig_rax }
    }

    #[inline(always)]
    pub fn number(self) -> u64 {
        read(self.0 + offset_of!(pt_regs, orig_rax) as u64)
    }

    /// The call's return value. Only valid once it has ended.
    #[inline(always)]
    pub fn result(self) -> u64 {
        read(self.0 + offset_of!(pt_regs, rax) as u64)
    }

    #[inline(always)]
    pub fn argument(self, index: usize) -> u64 {
        const OFFSETS: [usize; 6] = [
            offset_of!(pt_regs, rdi),
            offset_of!(pt_regs, rsi),
            offset_of!(pt_regs, rdx),
            offset_of!(pt_regs, r10),
            offset_of!(pt_regs, r8),
            offset_of!(pt_regs, r9),
        ];
        read(self.0 + OFFSETS[index] as u64)
    }

    /// 32-bit programs number their calls differently.
    #[inline(always)]
    pub fn is_64_bit(self) -> bool {
        read::<u16>(self.0 + offset_of!(pt_regs, cs) as u64) == 0x33
    }

    /// Sets `registers` to the frame that has entered the kernel. After a system call rip is already past the
    /// instruction, so `pc` is moved back into it; after a fault it is not.
    #[inline(never)]
    pub fn save_frame(self, registers: &mut Registers) {
        let register = |offset: usize| read::<u64>(self.0 + offset as u64);
        registers.pc = self.resume_address() - u64::from(self.number() != syscall::NONE);
        registers.sp = register(offset_of!(pt_regs, rsp));
        registers.bp = register(offset_of!(pt_regs, rbp));
        registers.bx = register(offset_of!(pt_regs, rbx));
        registers.guesses = 0;
    }

    /// Where the thread will go on.
    #[inline(always)]
    pub fn resume_address(self) -> u64 {
        read(self.0 + offset_of!(pt_regs, rip) as u64)
    }
}

/// A fast path of [`step`](memtrace_common::arch::step), for a frame that is based on rsp or rbp. `None` if it
/// needs words from outside the window or ends the walk. It avoids branches, each of which slows the verifier too.
#[inline(always)]
pub fn step_inside(window: &Window, registers: &mut Registers, rule: Rule) -> Option<()> {
    // SAFETY: `bp` follows `sp`, as `base::BP` follows `base::SP`.
    let from = unsafe { *(&raw const registers.sp).add(usize::from(rule.base.wrapping_sub(base::SP) & 1)) };
    let frame = from.wrapping_add(i64::from(rule.offset) as u64);
    let last = frame.wrapping_sub(8).wrapping_sub(window.start());
    let bp_below = 8 * u64::from(rule.bp_slot);
    let bx_below = 8 * u64::from(rule.bx_slot);
    // A register that is not saved is read from just above the frame, and then not used.
    let saved = |below: u64, old: u64| {
        let keep = below.wrapping_sub(1) as i64 >> 63;
        window.at(last.wrapping_add(8).wrapping_sub(below)) & !keep as u64 | old & keep as u64
    };
    if last >= window.words() || last + 8 < (bp_below | bx_below) || window.at(last) == 0 {
        return None;
    }
    registers.pc = window.at(last) - 1;
    registers.sp = frame;
    registers.bp = saved(bp_below, registers.bp);
    registers.bx = saved(bx_below, registers.bx);
    Some(())
}
