//! Who a client is, and what it may do.

use std::{io, os::fd::AsRawFd, sync::Arc};

use nix::unistd::Gid;
use tokio::net::UnixStream;

use super::quota::Quota;

/// What a client may see and trace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rights {
    /// Everything: for root, the socket's group, and a client with a certificate or the token.
    Full,
    /// Only this user's own processes.
    User(u32),
    /// Metrics, for anybody who can reach `--metrics`.
    Scraper(Profiles),
    /// Nothing, until a request comes with the token.
    Unauthenticated,
}

/// Whether the port of `--metrics` serves pprof too. Profiles name functions and files, which metrics don't.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Profiles {
    Served,
    Refused,
}

/// The client behind a request.
#[derive(Clone)]
pub struct Caller {
    pub rights: Rights,
    /// Only known on the Unix socket.
    pub pid: Option<u32>,
    pub quota: Arc<Quota>,
}

impl Caller {
    /// The user to whose processes the caller is confined, if it is.
    pub fn user(&self) -> Option<u32> {
        if let Rights::User(user) = self.rights { Some(user) } else { None }
    }
}

/// The supplementary groups that the peer had when it connected. `/proc` would race with the reuse of its pid.
fn groups_of(stream: &UnixStream) -> Vec<u32> {
    let mut groups = vec![0u32; 64];
    loop {
        let mut size = size_of_val(&groups[..]) as libc::socklen_t;
        // SAFETY: the buffer has `size` bytes.
        let failed = unsafe {
            libc::getsockopt(
                stream.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &mut size,
            )
        } != 0;
        if failed && io::Error::last_os_error().raw_os_error() != Some(libc::ERANGE) {
            return Vec::new();
        }
        // The kernel has set `size` to what it wrote or, after ERANGE, to what it needs.
        groups.resize(size as usize / size_of::<u32>(), 0);
        if !failed {
            return groups;
        }
    }
}

/// The rights and the pid of the process that has connected.
pub fn identify(stream: &UnixStream, group: Option<Gid>) -> io::Result<(Rights, Option<u32>)> {
    let peer = stream.peer_cred()?;
    let is_member =
        group.map(Gid::as_raw).is_some_and(|it| peer.gid() == it || groups_of(stream).contains(&it));
    let rights = if peer.uid() == 0 || is_member { Rights::Full } else { Rights::User(peer.uid()) };
    Ok((rights, peer.pid().map(|pid| pid as u32)))
}
