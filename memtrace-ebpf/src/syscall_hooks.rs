//! The places from which the probes on system calls can run. The daemon attaches the cheapest that lose nothing.
//!
//! | Where | Programs | Other calls pay | Skipped while a task on that CPU is preempted |
//! | --- | --- | --- | --- |
//! | The calls' functions | `before_…`, `after_…` and their stubs | Nothing | In the same program |
//! | The calls' own tracepoints | `…_first` | A little | In the bpf call or, from Linux 7.2, in the same program |
//! | The tracepoints of all calls | `syscall_entered`, `syscall_returned` | More | From Linux 7.0, in the same program |
//!
//! So a kernel that preempts its own code gets the last. `preemption` says what is added to that from Linux 7.0.

use aya_ebpf::{
    macros::{fentry, fexit, map, raw_tracepoint},
    maps::ProgramArray,
    programs::{FEntryContext, FExitContext, RawTracePointContext},
};

use crate::{
    arch::Syscall,
    preemption::{Program, first_program},
    ring::deliver_wake,
    syscalls::{on_syscall_entry, on_syscall_return},
};

#[raw_tracepoint(tracepoint = "sys_enter")]
fn syscall_entered(context: RawTracePointContext) -> u32 {
    on_syscall_entry(context.arg(1), Program::Spare)
}

#[raw_tracepoint(tracepoint = "sys_exit")]
fn syscall_returned(_: RawTracePointContext) -> u32 {
    on_syscall_return(Program::Spare, Syscall::result)
}

first_program!(syscall_entered_first, |_| {
    on_syscall_entry(Syscall::current_number(), Program::First);
});

first_program!(syscall_returned_first, |_| {
    on_syscall_return(Program::First, Syscall::result);
    deliver_wake();
});

/// A tail call to this index never jumps. See [`keep_own_stack`](crate::preemption::keep_own_stack).
const NOWHERE: u32 = 1;

/// Defines a program, and a stub that jumps to it.
///
/// A program is verified for one function, which takes a tenth of a second if it walks stacks. So the daemon loads the stub for
/// each function, and the program once.
macro_rules! with_stub {
    ($kind:ident, $name:ident, $stub:ident, $target:ident, |$context:ident: $type:ty| $body:expr) => {
        #[map]
        static $target: ProgramArray = ProgramArray::with_max_entries(1, 0);

        #[$kind]
        fn $stub(context: $type) -> u32 {
            // SAFETY: nothing is left to do or to drop.
            unsafe { $target.tail_call(&context, 0) };
            0
        }

        #[$kind]
        fn $name($context: $type) -> u32 {
            // SAFETY: there is no program to jump to, so the call returns.
            unsafe { $target.tail_call(&$context, NOWHERE) };
            $body
        }
    };
}

#[inline(always)]
fn on_function_entry() -> u32 {
    on_syscall_entry(Syscall::current_number(), Program::Spare)
}

#[inline(always)]
fn on_function_return(context: &FExitContext) -> u32 {
    // The function has one argument, and its result is not yet in the saved registers.
    let result = context.arg(1);
    on_syscall_return(Program::Spare, |_| result)
}

// A stub can only jump to a program for a function of its own type. The kernel describes these functions with two types, which
// differ in the name of the argument.
with_stub!(fentry, before_1, before_1_stub, BEFORE_1, |context: FEntryContext| on_function_entry());
with_stub!(fentry, before_2, before_2_stub, BEFORE_2, |context: FEntryContext| on_function_entry());
with_stub!(fexit, after_1, after_1_stub, AFTER_1, |context: FExitContext| on_function_return(&context));
with_stub!(fexit, after_2, after_2_stub, AFTER_2, |context: FExitContext| on_function_return(&context));
