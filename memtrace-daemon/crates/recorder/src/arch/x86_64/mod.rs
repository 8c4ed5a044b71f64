//! x86-64.

mod relocate;

use core::{
    arch::{asm, global_asm},
    ffi::CStr,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use memtrace_common::arch::Registers;

pub use self::relocate::{PROLOGUE_LEN, STUB_LEN, relocate};

/// The instruction that a uprobe puts in place of another's first byte.
pub const BREAKPOINT: [u8; 1] = [0xcc];

/// The name of the vDSO's function.
pub const CLOCK_GETTIME: &CStr = c"__vdso_clock_gettime";

/// What the dynamic linker may put for `$PLATFORM`; the library is the same under each of those names.
pub const PLATFORM: &[u8] = b"x86_64";

/// Who has called one of the library's functions.
#[derive(Clone, Copy)]
pub struct Caller {
    /// Where its return address is.
    pub slot: u64,
    pub bp: u64,
    /// rbx.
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
        Registers { pc, sp: self.slot + 8, bp: self.bp, bx: self.extra, guesses: 0 }
    }
}

/// Defines a function of up to three arguments, whose body also gets its [`Caller`]. With `unless`, a call goes
/// straight to the address in that element of a static array, if it is not 0.
macro_rules! with_caller {
    ($(#[$attribute:meta])* fn $name:ident($caller:ident, $first:pat, $second:pat, $third:pat) $(unless $table:ident[$index:expr])? $body:block) => {
        $(#[$attribute])*
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            extern "C" fn body($first: u64, $second: u64, $third: u64, slot: u64, bp: u64, extra: u64) -> u64 {
                let $caller = $crate::arch::Caller { slot, bp, extra };
                $body
            }
            core::arch::naked_asm!(
                ".cfi_startproc",
                $(concat!("mov r11, [rip + {table} + 8 * {index}] # ", stringify!($table)), "test r11, r11", "jz 2f", "jmp r11", "2:",)?
                "mov rcx, rsp", "mov r8, rbp", "mov r9, rbx", "jmp {body}",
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
    in_registers: [u64; 6],
    /// rax, and the return address. The further arguments follow.
    _between: [u64; 2],
}

impl Arguments {
    /// # Safety
    ///
    /// The call must have that argument.
    pub unsafe fn get(this: *const Self, index: usize) -> u64 {
        // SAFETY: see above.
        unsafe { *this.cast::<u64>().add(if index < 6 { index } else { index + 2 }) }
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
                ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi", "push \\register", ".cfi_adjust_cfa_offset 8", ".endr",
                "mov rdi, rsp", "call {body}", "mov r11, rax",
                ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax", "pop \\register", ".cfi_adjust_cfa_offset -8", ".endr",
                "jmp r11",
                ".cfi_endproc",
                body = sym body,
            )
        }
    };
}
pub(crate) use ahead_of;

/// Exports a function that does nothing, for the daemon to probe. The kernel emulates its first instruction.
macro_rules! probe_point {
    ($(#[$attribute:meta])* $name:ident($($argument:ident),*)) => {
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub extern "C" fn $name($($argument: u64),*) {
            core::arch::naked_asm!(".cfi_startproc", "nop", "ret", ".cfi_endproc")
        }
    };
}
pub(crate) use probe_point;

/// How many stubs [`stubs`] has room for.
pub const STUBS: usize = 8;

// A page of this library's own code, so that a stack can be walked from a stub. Each one's push, if it has one, is the
// last instruction before its `PROLOGUE_LEN`th byte.
global_asm!(
    ".pushsection .text.stubs, \"ax\"",
    ".balign 4096",
    ".globl memtrace_stubs", ".hidden memtrace_stubs", "memtrace_stubs:",
    ".rept {count}",
    ".cfi_startproc", ".fill {before}, 1, 0xcc", ".cfi_adjust_cfa_offset 8", ".fill {after}, 1, 0xcc", ".cfi_endproc",
    ".endr",
    ".balign 4096",
    ".popsection",
    count = const STUBS, before = const PROLOGUE_LEN, after = const STUB_LEN - PROLOGUE_LEN,
);

/// The page, of the largest size, for what [`relocate`] writes.
pub fn stubs() -> *mut [u8; STUB_LEN] {
    unsafe extern "C" {
        static mut memtrace_stubs: [u8; STUB_LEN];
    }
    &raw mut memtrace_stubs
}

/// The address of the running thread's `struct pthread`.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the structure starts with its own address.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly, preserves_flags)) };
    pointer
}

/// The start of that structure, which is longer than this.
pub fn control_block() -> Option<Range<u64>> {
    Some(thread_pointer()..thread_pointer() + 2048)
}

/// Stores a word, which every processor can see before this one next reads the clock.
pub fn store_before_clock(word: &AtomicU64, value: u64) {
    word.store(value, SeqCst);
}

/// Loads a word, and keeps the processor from doing so before it has `earlier`.
#[inline(always)]
pub fn load_after(earlier: u64, word: &AtomicU64) -> u64 {
    let mut value = earlier;
    // SAFETY: it adds 0 to the word's address.
    unsafe {
        asm!("and {0}, 0", "mov {0}, [{1} + {0}]", inout(reg) value, in(reg) word.as_ptr(), options(nostack, readonly))
    };
    value
}

pub fn abort() -> ! {
    // SAFETY: it raises SIGILL.
    unsafe { asm!("ud2", options(noreturn)) }
}
