//! The types in which each processor's file answers.

pub struct Jump {
    pub from: u64,
    pub target: u64,
    pub conditional: bool,
}

/// Where page faults can be seen.
#[allow(dead_code, reason = "each processor has one of them")]
pub enum FaultHook {
    /// For those in the program, and for those that the kernel takes for it.
    Tracepoints([&'static str; 2]),
    /// At the entry of this function of the kernel's.
    Function(&'static str),
}

/// What glibc's dynamic linker can put for `$PLATFORM`, in a program for one processor.
pub struct Platforms {
    pub names: &'static [&'static str],
    /// The same in a 32-bit program.
    pub names_32: &'static [&'static str],
    /// `e_machine` and `e_flags` in a library for such a program.
    pub header_32: (u16, u32),
}
