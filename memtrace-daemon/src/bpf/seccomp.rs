//! Whether a return probe kills a process that has a seccomp filter: CVE-2025-21834.
//!
//! From Linux 6.11 a return probe makes the system call `uretprobe`, which filters refuse. The fix exempts it from them.
//! Distributions carry both under other version numbers, so a child of the daemon tries it.

use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::{ForkResult, fork},
};

use crate::arch::SYS_URETPROBE;

const REACHED: i32 = 42;

extern "C" fn exit_as_reached(_: libc::c_int) {
    // SAFETY: it may be called in a signal handler.
    unsafe { libc::_exit(REACHED) }
}

/// Whether a child's `uretprobe` gets to the kernel's code for it, which answers with SIGILL outside a probe.
fn reaches_kernel(number: u32, filter: Option<&[libc::sock_filter]>) -> bool {
    // SAFETY: the child makes only system calls, with arguments that outlive them, and never returns.
    unsafe {
        match fork() {
            Ok(ForkResult::Child) => {
                // A filter that we are under ourselves may kill it, and that is no crash to report.
                libc::prctl(libc::PR_SET_DUMPABLE, 0, 0, 0, 0);
                libc::signal(libc::SIGILL, exit_as_reached as *const () as libc::sighandler_t);
                let is_ready = filter.is_none_or(|it| {
                    let program = libc::sock_fprog { len: it.len() as u16, filter: it.as_ptr().cast_mut() };
                    libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
                        && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
                            == 0
                });
                if is_ready {
                    libc::syscall(number.into());
                }
                libc::_exit(0)
            }
            Ok(ForkResult::Parent { child }) => {
                waitpid(child, None) == Ok(WaitStatus::Exited(child, REACHED))
            }
            Err(_) => false,
        }
    }
}

/// `is_suspect` says whether the kernel's version has the fault. It decides if the trial can't be made.
pub fn has_fault(is_suspect: bool) -> bool {
    let Some(number) = SYS_URETPROBE else { return false };
    let step = |code: u32, skip_unless, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip_unless, k };
    let refuse_it = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, number),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    !reaches_kernel(number, Some(&refuse_it)) && (is_suspect || reaches_kernel(number, None))
}

#[cfg(test)]
mod tests {
    use procfs::KernelVersion;

    use super::*;

    #[test]
    fn a_kernel_with_the_fix_is_cleared_whatever_its_version_says() {
        let version = KernelVersion::current().unwrap();
        if version >= KernelVersion::new(6, 14, 0) {
            assert!(!has_fault(true));
        }
        assert!(!has_fault(false) || version < KernelVersion::new(6, 13, 3));
    }
}
