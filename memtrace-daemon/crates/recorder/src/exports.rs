//! The functions of libc whose place the library takes.

use core::{
    ffi::CStr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use memtrace_common::recorder::state;

use crate::{
    arch::{self, Arguments, ahead_of, with_caller},
    bypass::{Function, LEFT_ALONE},
    connection::Link,
    environment::Environment,
    heap, linker, sandbox,
};

/// The process connects before its `main` can put the daemon out of reach.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn start() {
        Link::current().or_else(crate::start::connect);
    }
    start
};

with_caller! { #[unsafe(no_mangle)] fn malloc(caller, size, _, _) unless LEFT_ALONE[Function::Malloc] {
    heap::allocate(caller, Function::Malloc, [size, 0, 0], size, |result| result)
} }

with_caller! { #[unsafe(no_mangle)] fn free(caller, block, _, _) unless LEFT_ALONE[Function::Free] {
    heap::free(caller, block);
    0
} }

with_caller! { #[unsafe(no_mangle)] fn calloc(caller, count, size, _) unless LEFT_ALONE[Function::Calloc] {
    heap::allocate(caller, Function::Calloc, [count, size, 0], count.saturating_mul(size), |result| result)
} }

with_caller! { #[unsafe(no_mangle)] fn realloc(caller, block, size, _) unless LEFT_ALONE[Function::Realloc] {
    heap::resize(caller, block, size)
} }

with_caller! { #[unsafe(no_mangle)] fn posix_memalign(caller, out, alignment, size) unless LEFT_ALONE[Function::PosixMemalign] {
    // SAFETY: the call has just stored its block there.
    let block_of = |status| if status as u32 == 0 { unsafe { *(out as *const u64) } } else { 0 };
    heap::allocate(caller, Function::PosixMemalign, [out, alignment, size], size, block_of)
} }

with_caller! { #[unsafe(no_mangle)] fn aligned_alloc(caller, alignment, size, _) unless LEFT_ALONE[Function::AlignedAlloc] {
    heap::allocate(caller, Function::AlignedAlloc, [alignment, size, 0], size, |result| result)
} }

with_caller! { #[unsafe(no_mangle)] fn memalign(caller, alignment, size, _) unless LEFT_ALONE[Function::Memalign] {
    heap::allocate(caller, Function::Memalign, [alignment, size, 0], size, |result| result)
} }

/// AddressSanitizer would end a program in which another library comes before its own.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const core::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// libc's function of this name, which is kept in `place`.
fn next(place: &AtomicU64, name: &str) -> u64 {
    /// For a program that has found our function, and expects libc to have one.
    extern "C" fn fail() -> i64 {
        -1
    }
    if place.load(Relaxed) == 0 {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { arch::abort() };
        place.store(linker::next(name).map_or(fail as *const () as u64, |(address, _)| address), Relaxed);
    }
    place.load(Relaxed)
}

/// Exports functions that first run their expression, and then libc's.
macro_rules! watch {
    ($($($name:ident)|+ => |$arguments:pat_param| $body:expr;)*) => {$($(
        ahead_of!($name, {
            static NEXT: AtomicU64 = AtomicU64::new(0);
            next(&NEXT, concat!(stringify!($name), "\0"))
        }, |$arguments| $body);
    )+)*};
}

watch! {
    execv | execvp | execl | execlp | system | popen => |_| Environment::own().map(Environment::drop_unreachable_recorder);
    execve | execvpe | fexecve => |arguments| before_exec(arguments, 2);
    execveat => |arguments| before_exec(arguments, 3);
    posix_spawn | posix_spawnp => |arguments| before_exec(arguments, 5);
    // The environment follows the null pointer that ends the program's arguments.
    execle => |arguments| (1..).find(|&index| argument(arguments, index) == 0).map(|last| before_exec(arguments, last + 1));
    prctl => |arguments| before_system_call(libc::SYS_prctl, arguments, 0);
    syscall => |arguments| before_system_call(argument(arguments, 0) as i64, arguments, 1);
}

fn argument(arguments: *const Arguments, index: usize) -> u64 {
    // SAFETY: it is in a register, or the function's prototype says that it is there.
    unsafe { Arguments::get(arguments, index) }
}

/// The environment is the argument at `index`.
fn before_exec(arguments: *const Arguments, index: usize) {
    Environment(argument(arguments, index) as _).drop_unreachable_recorder();
}

/// The call's own arguments begin at `first`.
fn before_system_call(number: i64, arguments: *const Arguments, first: usize) {
    match number {
        libc::SYS_execve => before_exec(arguments, first + 2),
        libc::SYS_execveat => before_exec(arguments, first + 3),
        libc::SYS_prctl | libc::SYS_seccomp => {
            sandbox::note_call(number, [0, 1, 2].map(|index| argument(arguments, first + index)));
            let reads_clock_by_call =
                |link: &Link| link.shared().state.load(Relaxed) & state::CLOCK_BY_CALL != 0;
            if let Some(link) =
                Link::current().filter(|link| sandbox::forbids_clock(reads_clock_by_call(link)))
            {
                link.close();
            }
        }
        _ => {}
    }
}
