//! Starting the command that is to be traced.
//!
//! It is forked before this process has changed anything about itself, so that it has the signal mask, limits and
//! descriptors that it would have had without us. It then waits until the probes are on it.

use std::{
    ffi::{CString, OsStr, OsString},
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::{ffi::OsStrExt, net::UnixStream, process::CommandExt},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use nix::{
    sys::signal::{SigHandler, Signal, signal},
    unistd::{ForkResult, Gid, Pid, Uid, User, fork, initgroups, setgid, setgroups, setuid},
};

use super::signals::is_ignored;

/// The last byte of the message that lets the child exec. Names and values come before it, each with a NUL.
const GO: u8 = 1;

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Notes whether we were started with SIGPIPE ignored, so that the command can be too. It must run before Rust's
/// runtime, which always ignores that signal.
#[used]
#[unsafe(link_section = ".init_array")]
static REMEMBER_SIGPIPE: extern "C" fn() = {
    extern "C" fn remember() {
        SIGPIPE_WAS_IGNORED.store(is_ignored(Signal::SIGPIPE), Ordering::Relaxed);
    }
    remember
};

/// Who the command runs as.
pub struct Account {
    uid: Uid,
    gid: Gid,
    /// `None` if the uid is not in the system's database.
    user: Option<User>,
}

impl Account {
    /// A user from the system's database.
    pub fn of(user: User) -> Self {
        Self { uid: user.uid, gid: user.gid, user: Some(user) }
    }

    /// The user who called sudo, unless that was root.
    pub fn behind_sudo() -> Option<Self> {
        super::sudo::caller().map(|(uid, gid)| Self { uid, gid, user: User::from_uid(uid).ok().flatten() })
    }

    /// Makes this process the user's, and gives the command that user's environment.
    fn switch_to(&self, command: &mut Command) -> io::Result<()> {
        match &self.user {
            Some(user) => {
                initgroups(&CString::new(user.name.as_str())?, self.gid)?;
                command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
            }
            None => setgroups(&[self.gid])?,
        }
        // If the command starts another memtraced, that must not think that our caller ran it with sudo.
        for name in ["SUDO_UID", "SUDO_GID", "SUDO_USER", "SUDO_COMMAND"] {
            command.env_remove(name);
        }
        setgid(self.gid)?;
        Ok(setuid(self.uid)?)
    }
}

/// The command could not be started.
#[derive(Debug, thiserror::Error)]
#[error("can't run {program}: {}", self.explain())]
pub struct LaunchError {
    program: String,
    cause: io::Error,
}

impl LaunchError {
    fn explain(&self) -> String {
        match self.cause.kind() {
            io::ErrorKind::NotFound if self.program.contains('/') => "there is no such file".into(),
            io::ErrorKind::NotFound if std::env::var_os("SUDO_UID").is_none() => "it is not on PATH".into(),
            io::ErrorKind::NotFound => "it is not on PATH. sudo resets PATH, so give the full path".into(),
            io::ErrorKind::PermissionDenied => {
                "permission denied. Is it executable, and for this user?".into()
            }
            _ => self.cause.to_string(),
        }
    }

    /// The status that a shell would give.
    pub fn status(&self) -> u8 {
        if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

/// Shows bytes that are not UTF-8 as `\xNN`.
fn escape_invalid_utf8(text: &OsStr) -> String {
    let chunks = text.as_encoded_bytes().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

/// A child that waits to become the command. If this is dropped first, it exits.
pub struct Launcher {
    /// The child's pid, which the command will have.
    pub pid: Pid,
    program: String,
    /// Our message, which has the variables to set, lets the child exec. If that fails, it answers with the errno.
    channel: UnixStream,
}

impl Launcher {
    /// Forks the child that will run `words`, as the `account` if there is one. This process must have only one thread.
    pub fn fork(words: &[OsString], account: Option<&Account>) -> io::Result<Self> {
        let (ours, mut theirs) = UnixStream::pair()?;
        // SAFETY: with no other thread, the child may do anything.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self { pid: child, program: escape_invalid_utf8(&words[0]), channel: ours });
        }
        drop(ours);
        let mut message = Vec::new();
        if theirs.read_to_end(&mut message).is_ok() && message.pop() == Some(GO) {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]);
            let mut texts = message.split(|&byte| byte == 0).map(OsStr::from_bytes);
            while let (Some(name), Some(value)) = (texts.next(), texts.next()) {
                command.env(name, value);
            }
            if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
                // SAFETY: no handler is involved, and there is no other thread.
                unsafe { command.pre_exec(|| Ok(signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
            }
            let error = account
                .and_then(|account| account.switch_to(&mut command).err())
                .unwrap_or_else(|| command.exec());
            let _ = theirs.write_all(&error.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
        }
        // SAFETY: it has no conditions. The parent's destructors must not run here.
        unsafe { libc::_exit(127) }
    }

    /// Lets the child exec with these further variables, and waits until it has.
    pub fn release(mut self, variables: &[(&str, OsString)]) -> Result<Pid, LaunchError> {
        let texts = variables.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        let message = Vec::from_iter(texts.chain([&[GO][..]])).join(&0);
        let sent = self.channel.write_all(&message).and_then(|()| self.channel.shutdown(Shutdown::Write));
        let mut errno = [0; 4];
        // The exec closes the channel. So does a signal that kills the child, which its status will show.
        match sent.and_then(|()| self.channel.read_exact(&mut errno)) {
            Ok(()) => Err(LaunchError {
                program: self.program,
                cause: io::Error::from_raw_os_error(i32::from_ne_bytes(errno)),
            }),
            Err(_) => Ok(self.pid),
        }
    }
}
