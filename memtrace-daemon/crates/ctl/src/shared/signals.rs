//! Waiting for signals and for the command, so that the command is signalled as if we were not there.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::{ExitCode, ExitStatus},
    time::Instant,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        resource::{Resource, setrlimit},
        signal::{SigHandler, SigSet, Signal, kill, signal},
        signalfd::{SfdFlags, SignalFd, siginfo},
    },
    unistd::{Pid, getpgid, getpgrp, getpid, getsid, tcgetpgrp},
};

const ENDING: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
const OTHERS: [Signal; 5] =
    [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGWINCH, Signal::SIGCHLD];

/// The signals that this process has blocked, and reads from a descriptor.
pub struct Signals(SignalFd);

pub(super) fn is_ignored(which: Signal) -> bool {
    // SAFETY: with no new action, the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(which as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Signals {
    /// Blocks the signals. It must be called before any thread starts, since they inherit the mask.
    pub fn block() -> io::Result<Self> {
        // Under nohup, SIGHUP stays ignored.
        let wanted = |&signal: &Signal| signal != Signal::SIGHUP || !is_ignored(signal);
        let set: SigSet = ENDING.into_iter().chain(OTHERS).filter(wanted).collect();
        set.thread_block()?;
        // SAFETY: no handler is involved. If it were ignored, the command's status would be thrown away.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        Ok(Self(SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?))
    }

    fn next(&self, timeout: PollTimeout) -> Option<(Signal, siginfo)> {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout).ok()?;
        let info = self.0.read_signal().ok()??;
        Some((Signal::try_from(info.ssi_signo as i32).ok()?, info))
    }

    /// Waits for a signal, and says whether it asks us to end.
    pub fn asked_to_end(&self, timeout: PollTimeout) -> bool {
        self.next(timeout).is_some_and(|(signal, _)| ENDING.contains(&signal))
    }

    /// Waits for the command to exit, and passes on the signals that were sent to us alone. Also says whether
    /// one of them has just asked it to end.
    pub fn wait_for(&self, command: Pid) -> (ExitStatus, bool) {
        let mut asked: Option<Instant> = None;
        loop {
            let mut status = 0;
            // SAFETY: the pointer is valid. nix's wrapper fails on real-time signals.
            if unsafe { libc::waitpid(command.as_raw(), &mut status, libc::WNOHANG | libc::WUNTRACED) }
                == command.as_raw()
            {
                if !libc::WIFSTOPPED(status) {
                    // Only a recent signal counts: an interactive interpreter may have handled a Ctrl-C hours ago.
                    return (
                        ExitStatus::from_raw(status),
                        asked.is_some_and(|it| it.elapsed().as_secs() < 30),
                    );
                }
                stop_with(command);
            }
            if let Some((signal, info)) = self.next(PollTimeout::NONE) {
                asked = ENDING.contains(&signal).then(Instant::now).or(asked);
                if signal != Signal::SIGCHLD && !has_reached(command, signal, &info) {
                    let _ = kill(command, signal);
                }
            }
        }
    }
}

/// A shell only gets its terminal back from a command that has stopped itself if we stop too.
fn stop_with(command: Pid) {
    let foreground = File::open("/dev/tty").ok().and_then(|terminal| tcgetpgrp(terminal).ok());
    if foreground.is_some_and(|group| group == getpgrp() || Ok(group) == getpgid(Some(command))) {
        // Unlike SIGSTOP, this does nothing if there is no shell to continue us.
        let _ = kill(getpid(), Signal::SIGTSTP);
        if Ok(getpgrp()) != getpgid(Some(command)) {
            let _ = kill(command, Signal::SIGCONT);
        }
    }
}

/// Whether the command has had the signal already, or sent it.
fn has_reached(command: Pid, signal: Signal, info: &siginfo) -> bool {
    if info.ssi_code != libc::SI_KERNEL {
        return info.ssi_pid == command.as_raw() as u32;
    }
    // A terminal signals the whole process group, except that a hang-up goes to the session's leader alone.
    let leads_session = getsid(None) == Ok(getpid());
    getpgid(Some(command)) == Ok(getpgrp())
        && signal != Signal::SIGALRM
        && !(signal == Signal::SIGHUP && leads_session)
}

/// Ends this process the way that the command ended, so that a shell or a supervisor sees no difference.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    // Our own core would be of no use, and might overwrite the command's.
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    let _ = SigSet::all().thread_unblock();
    // SAFETY: no handler is involved.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
    }
    ExitCode::from(128 + number as u8)
}
