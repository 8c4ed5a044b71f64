//! aarch64.

use core::{mem::offset_of, ptr::read_volatile};

use aya_ebpf::{
    Global,
    helpers::{bpf_get_current_task_btf, bpf_task_pt_regs},
    macros::{fentry, kprobe},
    programs::{FEntryContext, ProbeContext},
};
use memtrace_common::{
    PAGE_SIZE,
    arch::{Memory, Registers, Rule, base, unsigned},
    calls::NESTING_DISTANCE,
};

use crate::{
    fault::{self, Fault},
    kernel::{CONTINUE, STOP, checked_once, current_task, field, read, repeat, trampoline, untyped},
    maps::current_ids,
    user::user_word,
    window::Window,
};

/// The start of the kernel's `struct pt_regs`.
#[repr(C)]
struct Saved {
    x: [u64; 31],
    sp: u64,
    pc: u64,
    state: u64,
    /// A system call's result takes the place of its first argument.
    first_argument: u64,
    syscall: i32,
}

/// The daemon sets it before it loads the programs.
#[unsafe(no_mangle)]
static PAGE_SHIFT: Global<u32> = Global::new(0);

/// The logarithm of the size of the kernel's pages.
#[inline(always)]
pub fn page_shift() -> u32 {
    PAGE_SHIFT.load()
}

/// The addresses by which the running thread's control block is known.
pub type ThreadAddresses = [u64; 2];

/// A main thread sets its own thread pointer, of which the kernel only learns when it next switches tasks. But glibc
/// tells it at once where in the block the thread's id is. musl gives that same address for its other threads.
#[inline(always)]
pub fn thread_addresses() -> ThreadAddresses {
    let (pid, tid) = current_ids();
    let of_main = if pid == tid { field!(current_task(), task_tid_address) } else { 0 };
    [field!(current_task(), task_thread_pointer), of_main]
}

// There is no tracepoint for page faults, so the daemon attaches one of these two to `handle_mm_fault`.

#[fentry]
fn fault_handled(context: FEntryContext) -> u32 {
    on_fault(context.arg(1), context.arg(2), context.arg(3))
}

#[kprobe]
fn fault_probed(context: ProbeContext) -> u32 {
    let registers = ProbeRegisters(context.regs);
    on_fault(registers.x(1), registers.x(2) as u32, registers.x(3))
}

#[inline(always)]
fn on_fault(address: u64, flags: u32, saved_registers: u64) -> u32 {
    const FAULT_FLAG_WRITE: u32 = 1;
    const FAULT_FLAG_USER: u32 = 1 << 6;
    // The kernel also calls the function for pages that nothing has touched, as for `MAP_POPULATE`.
    if saved_registers == 0 {
        return 0;
    }
    let access = if flags & FAULT_FLAG_WRITE == 0 { 0 } else { fault::WRITE | fault::MAYBE_PRESENT };
    fault::remember(Fault {
        address,
        error: access | if flags & FAULT_FLAG_USER == 0 { 0 } else { fault::USER },
    })
}

/// Whether the open call at `slot` is still under way, as far as the stack shows, at the entry of a later one. It is if its
/// return address, which may be the trampoline's, is in x30 after a jump, or else saved in its frame.
#[inline(always)]
pub fn is_under_way(registers: ProbeRegisters, window: &mut Window, slot: u64, return_address: u64) -> bool {
    let (sp, bp, lr) = (registers.return_slot(), registers.x(29), registers.x(30));
    find_return_address(window, &Wanted { sp, bp, lr, slot, return_address }) != 0
}

#[repr(C)]
struct Wanted {
    sp: u64,
    bp: u64,
    lr: u64,
    slot: u64,
    return_address: u64,
}

checked_once!(find_return_address = search_frames(window: Window, wanted: Wanted));

#[inline(always)]
fn search_frames(window: &mut Window, &Wanted { sp, bp, lr, slot, return_address }: &Wanted) -> bool {
    let mut search = Search { window, next: bp, end: slot, return_address, found: lr };
    if sp != slot {
        // A `longjmp` leaves the saved address behind, in a part of the stack that may not be written again. So only the
        // outermost frame record counts, unless the code keeps none or is CUDA's, whose frames are too many.
        let has_records = slot - sp < NESTING_DISTANCE && (sp..slot).contains(&bp);
        let start = sp.max(slot.wrapping_sub(PAGE_SIZE as u64));
        search.window.load_up_to(start, slot);
        if has_records {
            repeat(NESTING_DISTANCE as u32 / 16, pass_record, &mut search);
        } else {
            search.next = start;
            repeat(PAGE_SIZE as u32 / 8, try_word, &mut search);
        }
    }
    search.has_found()
}

/// The same for a call of the recorder's, given where that has saved its return address: in the top word of its frame.
#[inline(always)]
pub fn is_in_recorder(
    registers: ProbeRegisters,
    window: &mut Window,
    saved_at: u64,
    return_address: u64,
) -> bool {
    user_word(saved_at) == Some(return_address)
        && is_under_way(registers, window, saved_at + 8, return_address)
}

struct Search<'a> {
    window: &'a mut Window,
    next: u64,
    end: u64,
    return_address: u64,
    found: u64,
}

impl Search<'_> {
    #[inline(always)]
    fn has_found(&self) -> bool {
        let found = unsigned(self.found);
        // The trampoline starts a page, and looking it up is slow.
        found != 0
            && (found == self.return_address
                || (found.is_multiple_of(PAGE_SIZE as u64) && found == trampoline()))
    }
}

#[inline(always)]
fn pass_record(_: u64, search: &mut Search) -> i64 {
    let record = search.next;
    search.next = search.window.word(record).unwrap_or(0);
    search.found = search.window.word(record + 8).unwrap_or(0);
    if record < search.next && search.next < search.end { CONTINUE } else { STOP }
}

#[inline(always)]
fn try_word(_: u64, search: &mut Search) -> i64 {
    search.found = search.window.word(search.next).unwrap_or(0);
    search.next += 8;
    if search.next < search.end && !search.has_found() { CONTINUE } else { STOP }
}

/// The registers at a probe.
#[derive(Clone, Copy)]
pub struct ProbeRegisters(pub *mut aya_ebpf::bindings::pt_regs);

impl ProbeRegisters {
    /// Volatile, because the verifier allows no arithmetic on the context, which merged loads would need.
    #[inline(always)]
    fn at(self, offset: usize) -> u64 {
        // SAFETY: the pointer is the program's context.
        unsafe { read_volatile(self.0.byte_add(offset).cast()) }
    }

    #[inline(always)]
    fn x(self, number: usize) -> u64 {
        self.at(offset_of!(Saved, x) + 8 * number)
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.at(offset_of!(Saved, pc))
    }

    #[inline(always)]
    pub fn result(self) -> u64 {
        self.x(0)
    }

    /// At a function's entry or at its `ret`: the slot that its call is known by.
    #[inline(always)]
    pub fn return_slot(self) -> u64 {
        self.at(offset_of!(Saved, sp))
    }

    /// At the same places: its return address.
    #[inline(always)]
    pub fn return_address(self, _slot: u64) -> Option<u64> {
        Some(self.x(30))
    }

    /// At a function's entry: a pair of words that follows six other arguments.
    #[inline(always)]
    pub fn seventh_argument(self, _slot: u64) -> [u64; 2] {
        [self.x(6), self.x(7)]
    }

    /// At a function's entry: the address of its second argument, a structure of more than two words.
    #[inline(always)]
    pub fn large_argument(self, _slot: u64) -> u64 {
        self.x(1)
    }

    /// After a function's return: the slot that its call was known by.
    #[inline(always)]
    pub fn returned_slot(self) -> u64 {
        self.return_slot()
    }

    #[inline(always)]
    pub fn save_arguments(self, arguments: &mut [u64; 8]) {
        arguments[..6].copy_from_slice(&[self.x(0), self.x(1), self.x(2), self.x(3), self.x(4), self.x(5)]);
    }

    /// The caller's frame, given the call's slot and its return address. The function must not yet have changed x29, or
    /// must have restored it.
    #[inline(always)]
    pub fn caller(self, slot: u64, return_address: u64) -> Registers {
        Registers { pc: return_address.wrapping_sub(1), sp: slot, bp: self.x(29), lr: 0, guesses: 0 }
    }
}

/// The numbers of system calls.
pub mod syscall {
    /// The thread has entered the kernel by a fault or an interrupt.
    pub const NONE: u64 = u64::MAX;
    pub const EXIT_GROUP: u64 = 94;
    pub const SHMAT: u64 = 196;
    pub const SHMDT: u64 = 197;
    pub const BRK: u64 = 214;
    pub const MUNMAP: u64 = 215;
    pub const MREMAP: u64 = 216;
    pub const EXECVE: u64 = 221;
    pub const MMAP: u64 = 222;
    pub const MPROTECT: u64 = 226;
    pub const MADVISE: u64 = 233;
    pub const EXECVEAT: u64 = 281;
    pub const PKEY_MPROTECT: u64 = 288;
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
        i64::from(unsafe { (*(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const Saved)).syscall }) as u64
    }

    #[inline(always)]
    pub fn number(self) -> u64 {
        i64::from(read::<i32>(self.0 + offset_of!(Saved, syscall) as u64)) as u64
    }

    #[inline(always)]
    fn x(self, number: usize) -> u64 {
        read(self.0 + (offset_of!(Saved, x) + 8 * number) as u64)
    }

    /// The call's return value. Only valid once it has ended.
    #[inline(always)]
    pub fn result(self) -> u64 {
        self.x(0)
    }

    #[inline(always)]
    pub fn argument(self, index: usize) -> u64 {
        if index == 0 { read(self.0 + offset_of!(Saved, first_argument) as u64) } else { self.x(index) }
    }

    /// 32-bit programs number their calls differently.
    #[inline(always)]
    pub fn is_64_bit(self) -> bool {
        const PSR_MODE32_BIT: u64 = 0x10;
        read::<u64>(self.0 + offset_of!(Saved, state) as u64) & PSR_MODE32_BIT == 0
    }

    /// Sets `registers` to the frame that has entered the kernel. After a system call the program counter is already past
    /// the instruction, so `pc` is moved back into it; after a fault it is not.
    #[inline(never)]
    pub fn save_frame(self, registers: &mut Registers) {
        registers.pc = self.resume_address() - u64::from(self.number() != syscall::NONE);
        registers.sp = read(self.0 + offset_of!(Saved, sp) as u64);
        registers.bp = self.x(29);
        registers.lr = self.x(30);
        registers.guesses = 0;
    }

    /// Where the thread will go on.
    #[inline(always)]
    pub fn resume_address(self) -> u64 {
        read(self.0 + offset_of!(Saved, pc) as u64)
    }
}

/// A fast path of [`step`](memtrace_common::arch::step), for a frame that has made a call and has a frame record. `None` if
/// it needs words from outside the window or ends the walk. It has few branches, each of which slows the verifier too.
#[inline(always)]
pub fn step_inside(window: &Window, registers: &mut Registers, rule: Rule) -> Option<()> {
    // SAFETY: `bp` follows `sp`, as `base::BP` follows `base::SP`.
    let from = unsafe { *(&raw const registers.sp).add(usize::from(rule.base.wrapping_sub(base::SP) & 1)) };
    let frame = from.wrapping_add(i64::from(rule.offset) as u64);
    let last = frame.wrapping_sub(8 * rule.return_slot()).wrapping_sub(window.start());
    let is_unusual = registers.lr | u64::from(rule.bp_slot ^ (rule.lr_slot + 1)) != 0 || rule.lr_slot == 0;
    let return_address = unsigned(window.at(last));
    if is_unusual || last >= window.words() || last < 8 || return_address == 0 {
        return None;
    }
    registers.pc = return_address - 1;
    registers.sp = frame;
    registers.bp = window.at(last - 8);
    Some(())
}
