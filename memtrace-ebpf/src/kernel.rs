//! Reading the kernel's structures, at the offsets that the daemon found in its BTF.

use core::{ffi::c_void, mem::MaybeUninit};

use aya_ebpf::helpers::{bpf_find_vma, bpf_get_current_task_btf, bpf_loop, generated::bpf_probe_read_kernel};
use memtrace_common::{maps::FileStamp, offsets::KernelOffsets};

/// The daemon sets these before it loads the programs.
#[unsafe(no_mangle)]
pub static OFFSETS: KernelOffsets = KernelOffsets::UNSET;

/// The offset of a field of [`KernelOffsets`].
macro_rules! offset {
    ($field:ident) => {
        // SAFETY: it is a static. The read is volatile because the loader changes the value.
        u64::from(unsafe { core::ptr::read_volatile(&raw const $crate::kernel::OFFSETS.$field) })
    };
}
pub(crate) use offset;

/// Reads a field of the kernel structure at the address `$base`. Gives 0 if it can't be read.
macro_rules! field {
    ($base:expr, $field:ident) => {
        $crate::kernel::field!($base, $field as u64)
    };
    ($base:expr, $field:ident as $type:ty) => {
        $crate::kernel::read::<$type>($base + $crate::kernel::offset!($field))
    };
}
pub(crate) use field;

/// Reads an integer from the kernel's memory. Gives 0 if it can't be read.
#[inline(always)]
pub fn read<T: Default>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the address, and writes zeros if it fails. `T` is an integer. A test of the result
    // would double the paths that the verifier follows.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as *const c_void);
        value.assume_init()
    }
}

/// The address of the running thread's `task_struct`.
#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper has no conditions.
    unsafe { aya_ebpf::helpers::bpf_get_current_task() }
}

/// The verifier allows no variable offset from a pointer whose type it knows. Passing it through a helper
/// makes it a plain number.
#[inline(always)]
pub fn untyped(pointer: u64) -> u64 {
    read(&raw const pointer as u64)
}

/// Fills in the stamp of a `struct file`.
#[inline(always)]
pub fn stamp_file(file: u64, stamp: &mut FileStamp) {
    let inode = field!(file, file_inode);
    stamp.size = field!(inode, inode_size);
    stamp.modified_seconds = field!(inode, inode_modified_seconds);
    stamp.modified_nanoseconds = field!(inode, inode_modified_nanoseconds as u32);
    // From Linux 6.13 the top bit is a flag.
    let nanoseconds = field!(inode, inode_changed_nanoseconds as u32) & !(1 << 31);
    stamp.changed = field!(inode, inode_changed_seconds) * 1_000_000_000 + u64::from(nanoseconds);
    stamp.inode = field!(inode, inode_number as u32);
}

/// Whether some of these addresses are where the running process's program has its code.
#[inline(always)]
pub fn overlaps_program(start: u64, end: u64) -> bool {
    let mm = field!(current_task(), task_mm);
    start < field!(mm, mm_end_code) && field!(mm, mm_start_code) < end
}

/// The `struct file` behind a mapping. It is 0 for a program's copy of its own code, although huge pages have a file.
#[inline(always)]
pub fn file_behind(vma: u64, start: u64, end: u64) -> u64 {
    const VM_HUGETLB: u64 = 0x40_0000;
    if field!(vma, vma_flags) & VM_HUGETLB != 0 && overlaps_program(start, end) {
        0
    } else {
        field!(vma, vma_file)
    }
}

/// The address that return probes put on the running process's stacks.
#[inline(always)]
pub fn trampoline() -> u64 {
    field!(field!(field!(current_task(), task_mm), mm_xol_area), xol_address)
}

/// The `struct file` that the running process has open as `descriptor`.
#[inline(always)]
pub fn open_file(descriptor: u64) -> u64 {
    let table = field!(field!(field!(current_task(), task_files), files_table), table_files);
    read(table + 8 * u64::from(descriptor as u32))
}

/// `CLOCK_MONOTONIC`, in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no conditions.
    unsafe { aya_ebpf::helpers::bpf_ktime_get_ns() }
}

/// The error from [`find_vma`] when nothing is mapped at the address.
pub const NOT_MAPPED: i64 = -2;

/// Calls `found` with the running process's mapping of `address`. It fails, and doesn't wait, if another
/// thread is changing the mappings. `context` must be on the stack.
#[inline(always)]
pub fn find_vma<C>(address: u64, found: extern "C" fn(u64, u64, &mut C) -> i64, context: &mut C) -> i64 {
    // SAFETY: the callback has the signature that the helper calls, and takes this context.
    unsafe {
        bpf_find_vma(bpf_get_current_task_btf(), address, found as *mut c_void, (&raw mut *context).cast(), 0)
    }
}

/// What the body of [`repeat`] returns to go on.
pub const CONTINUE: i64 = 0;
/// What the body of [`repeat`] returns to stop.
pub const STOP: i64 = 1;

/// Calls the body up to `times` times through `bpf_loop`, so that the verifier checks it once and not for each round.
/// The body must capture nothing, and `context` must be on the stack.
#[inline(always)]
pub fn repeat<C, F: Fn(u64, &mut C) -> i64>(times: u32, _body: F, context: &mut C) {
    /// The verifier demands a result of 0 or 1. The compiler may return any register that it knows to hold 1, which
    /// verifiers up to 6.12 can't always tell, so the result is masked.
    #[inline(never)]
    extern "C" fn round<C, F: Fn(u64, &mut C) -> i64>(index: u64, context: &mut C) -> u64 {
        const { assert!(size_of::<F>() == 0) };
        // SAFETY: `F` has no bytes, and the caller has shown that a value of it exists.
        let body: F = unsafe { core::mem::zeroed() };
        opaque(body(index, context) as u64) & 1
    }
    // SAFETY: the callback has the signature that the helper calls, and takes this context.
    unsafe { bpf_loop(times, round::<C, F> as *mut c_void, (&raw mut *context).cast(), 0) };
}

/// Defines `$name`, which calls `$body` through a global function. The first argument is mutable, the others
/// are shared, and the result is cast to `u64`.
///
/// The verifier checks a global function once, on its own. It checks any other function again for each path to it
/// and for each round of a loop around it, which makes loading take seconds.
macro_rules! checked_once {
    ($name:ident = $body:ident($own:ident: $state:ty $(, $shared:ident: $type:ty)*)) => {
        #[inline(always)]
        fn $name($own: &mut $state $(, $shared: &$type)*) -> u64 {
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $name($own: *mut $state $(, $shared: *const $type)*) -> u64 {
                // SAFETY: they are the references above. The verifier doesn't know that they aren't null.
                match unsafe { ($own.as_mut(), $($shared.as_ref(),)*) } {
                    (Some($own), $(Some($shared),)*) => $body($own $(, $shared)*) as u64,
                    _ => 0,
                }
            }
            $name($own $(, $shared)*)
        }
    };
}
pub(crate) use checked_once;

/// Hides from the compiler what it knows of `value`, so that it keeps a bounds check that the verifier needs.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    core::hint::black_box(value)
}
