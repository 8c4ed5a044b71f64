//! aarch64.

mod relocate;

use core::{
    arch::{asm, global_asm},
    ffi::CStr,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use memtrace_common::arch::{LARGEST_PAGE, Registers};

pub use self::relocate::STUB_LEN;
use crate::imports;

/// How much of a function is looked at.
pub const PROLOGUE_LEN: usize = 4;

/// The instruction that a uprobe puts in place of another: `brk #5`.
pub const BREAKPOINT: [u8; 4] = 0xd420_00a0_u32.to_le_bytes();

/// The name of the vDSO's function.
pub const CLOCK_GETTIME: &CStr = c"__kernel_clock_gettime";

/// What the dynamic linker puts for `$PLATFORM`.
pub const PLATFORM: &[u8] = b"aarch64";

/// Who has called one of the library's functions.
#[derive(Clone, Copy)]
pub struct Caller {
    /// Where [`with_caller`] has saved its return address, just below its frame.
    pub slot: u64,
    pub bp: u64,
    /// Always 0.
    pub extra: u64,
}

impl Caller {
    #[inline(always)]
    pub fn return_address(self) -> u64 {
        // SAFETY: the call is under way.
        unsafe { *(self.slot as *const u64) }
    }

    #[inline(always)]
    pub fn registers(self) -> Registers {
        let pc = self.return_address().wrapping_sub(1);
        Registers { pc, sp: self.slot + 8, bp: self.bp, lr: 0, guesses: 0 }
    }
}

/// Defines a function of up to three arguments, whose body also gets its [`Caller`]. With `unless`, a call goes
/// straight to the address in that element of a static array, if it is not 0.
macro_rules! with_caller {
    ($(#[$attribute:meta])* fn $name:ident($caller:ident, $first:pat, $second:pat, $third:pat) $(unless $table:ident[$index:expr])? $body:block) => {
        $(#[$attribute])*
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            extern "C" fn body($first: u64, $second: u64, $third: u64, slot: u64, bp: u64) -> u64 {
                let $caller = $crate::arch::Caller { slot, bp, extra: 0 };
                $body
            }
            core::arch::naked_asm!(
                ".cfi_startproc",
                $(
                    concat!("adrp x16, {table} + 8 * {index} // ", stringify!($table)),
                    "ldr x16, [x16, :lo12:{table} + 8 * {index}]", "cbz x16, 2f", "br x16", "2:",
                )?
                "stp x29, x30, [sp, #-16]!", ".cfi_def_cfa_offset 16", ".cfi_offset x29, -16", ".cfi_offset x30, -8",
                "add x3, sp, #8", "mov x4, x29", "mov x29, sp", "bl {body}",
                "ldp x29, x30, [sp], #16", ".cfi_def_cfa_offset 0", ".cfi_restore x29", ".cfi_restore x30", "ret",
                ".cfi_endproc",
                $(table = sym $table, index = const $index as usize,)?
                body = sym body,
            )
        }
    };
}
pub(crate) use with_caller;

/// The arguments of a call that [`ahead_of`] has stopped.
#[repr(C)]
pub struct Arguments {
    /// The further arguments follow.
    in_registers: [u64; 8],
}

impl Arguments {
    /// # Safety
    ///
    /// The call must have that argument.
    pub unsafe fn get(this: *const Self, index: usize) -> u64 {
        // SAFETY: see above.
        unsafe { *this.cast::<u64>().add(index) }
    }
}

/// Exports a function with any number of integer arguments. It runs `body`, and then jumps to the next function of that
/// name with the stack and the arguments as they were. `next` is a static in which that is kept.
macro_rules! ahead_of {
    ($name:ident, $next:expr, |$arguments:pat_param| $body:expr) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            extern "C" fn body($arguments: *const $crate::arch::Arguments) -> u64 {
                $body;
                $next
            }
            core::arch::naked_asm!(
                ".cfi_startproc",
                "stp x29, x30, [sp, #-80]!", ".cfi_def_cfa_offset 80", ".cfi_offset x29, -80", ".cfi_offset x30, -72",
                "mov x29, sp",
                "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
                "add x0, sp, #16", "bl {body}", "mov x16, x0",
                "ldp x0, x1, [sp, #16]", "ldp x2, x3, [sp, #32]", "ldp x4, x5, [sp, #48]", "ldp x6, x7, [sp, #64]",
                "ldp x29, x30, [sp], #80", ".cfi_def_cfa_offset 0", ".cfi_restore x29", ".cfi_restore x30",
                "br x16",
                ".cfi_endproc",
                body = sym body,
            )
        }
    };
}
pub(crate) use ahead_of;

/// Exports a function that does nothing, for the daemon to probe. The kernel emulates its one instruction.
macro_rules! probe_point {
    ($(#[$attribute:meta])* $name:ident($($argument:ident),*)) => {
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub extern "C" fn $name($($argument: u64),*) {
            core::arch::naked_asm!(".cfi_startproc", "ret", ".cfi_endproc")
        }
    };
}
pub(crate) use probe_point;

/// How many stubs [`stubs`] has room for.
pub const STUBS: usize = 8;

// A page of this library's own code, so that a stack can be walked from a stub. `relocate` has the layout of each. The kernel
// brings the instruction cache up to date when the page becomes executable again.
global_asm!(
    ".pushsection .text.stubs, \"ax\"",
    ".balign {page}",
    ".globl memtrace_stubs", ".hidden memtrace_stubs", "memtrace_stubs:",
    ".rept {count}",
    ".cfi_startproc", ".skip 8", ".cfi_def_cfa x17, 0", ".skip 16", ".cfi_endproc",
    ".cfi_startproc", ".skip 4", ".cfi_negate_ra_state", ".skip 8", ".cfi_endproc",
    ".skip 20",
    ".endr",
    ".balign {page}",
    ".popsection",
    count = const STUBS, page = const LARGEST_PAGE,
);

/// The page, of the largest size, for what [`relocate`] writes.
pub fn stubs() -> *mut [u8; STUB_LEN] {
    unsafe extern "C" {
        static mut memtrace_stubs: [u8; STUB_LEN];
    }
    &raw mut memtrace_stubs
}

/// Writes a stub that does what the function at `from` does, whose `code` is as its file has it. `stub` will be at `address`.
/// Returns where the stub begins. `None` if the instruction can't be moved.
pub fn relocate(
    code: &[u8; PROLOGUE_LEN],
    from: u64,
    stub: &mut [u8; STUB_LEN],
    address: u64,
) -> Option<u64> {
    let lacks_guarded_stack: u64;
    // SAFETY: it is `chkfeat`, which clears that bit if returns are checked, and does nothing on older processors.
    unsafe {
        asm!("hint #40", inout("x16") 1u64 => lacks_guarded_stack, options(nomem, nostack, preserves_flags))
    };
    relocate::write(u32::from_le_bytes(*code), from, stub, address, lacks_guarded_stack != 0)
}

/// Where the running thread's `struct pthread` ends.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: it only reads the register.
    unsafe { asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags)) };
    pointer
}

/// All of that structure.
pub fn control_block() -> Option<Range<u64>> {
    // SAFETY: it is that function.
    let start = unsafe { imports::pthread_self?() };
    memtrace_common::arch::is_thread_at(start, thread_pointer()).then(|| start..thread_pointer())
}

/// Stores a word, which every processor can see before this one next reads the clock.
pub fn store_before_clock(word: &AtomicU64, value: u64) {
    word.store(value, SeqCst);
    // SAFETY: it only waits.
    unsafe { asm!("dsb ish", options(nostack, preserves_flags)) };
}

/// Loads a word, and keeps the processor from doing so before it has `earlier`.
#[inline(always)]
pub fn load_after(earlier: u64, word: &AtomicU64) -> u64 {
    let mut value = earlier;
    // SAFETY: it adds 0 to the word's address.
    unsafe {
        asm!("eor {0}, {0}, {0}", "ldr {0}, [{1}, {0}]", inout(reg) value, in(reg) word.as_ptr(), options(nostack, readonly))
    };
    value
}

pub fn abort() -> ! {
    // SAFETY: it raises SIGILL.
    unsafe { asm!("udf #0", options(noreturn)) }
}
