//! The socket to which recorders connect. Anybody can, but only a followed process gets anything.

use std::{
    collections::VecDeque,
    fs::{self, Permissions},
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use bytemuck::Zeroable;
use memtrace_common::recorder::{Request, reply};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::{
    io::Errno,
    net::{
        self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
        SocketFlags, SocketType, sockopt::socket_peercred,
    },
};

use super::library::make_folder;
use crate::{
    bpf::{Maps, Refusal},
    linux::{clock, health::Health, process},
};

const FOLDER: &str = "/run/memtrace";
const PREFIX: &str = "recorder-";

/// Each process in the queue waits a tenth of a second for a daemon that is stopped. Any other tries again later.
const QUEUE_LEN: i32 = 7;

/// How many can have connected, and not yet have sent their request. The oldest makes way.
const MAX_WAITING: usize = 64;

/// How often the connections of the processes that have ended are closed.
const SWEEP: Duration = Duration::from_millis(250);

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Removes the socket when it is dropped.
pub struct Listener {
    pub path: String,
}

impl Listener {
    pub fn start(maps: Arc<Maps>, health: &Health) -> io::Result<Self> {
        make_folder(Path::new(FOLDER))?;
        remove_stale_sockets();
        // A process that an earlier daemon has started must not take this one for it.
        let listener =
            Self { path: format!("{FOLDER}/{PREFIX}{}-{:x}.sock", std::process::id(), clock::now()) };
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        net::bind(&socket, &SocketAddrUnix::new(&listener.path)?)?;
        fs::set_permissions(&listener.path, Permissions::from_mode(0o666))?;
        net::listen(&socket, QUEUE_LEN)?;
        health.spawn("recorders", move || run(&socket, &maps))?;
        Ok(listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Or the next daemon will.
        let _ = fs::remove_file(&self.path);
    }
}

/// Those of daemons that were killed.
fn remove_stale_sockets() {
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let pid = || name.to_str()?.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok();
        if pid().is_some_and(|pid| process::of_thread(pid).is_none()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn run(socket: &OwnedFd, maps: &Maps) {
    // A process that starts is waiting for this thread.
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -10);
    let mut waiting = VecDeque::<OwnedFd>::new();
    let mut swept = Instant::now();
    loop {
        let sockets = waiting.iter().chain([socket]);
        let mut sockets = Vec::from_iter(sockets.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)));
        let _ = poll(&mut sockets, PollTimeout::try_from(SWEEP).unwrap_or(PollTimeout::MAX));
        match net::accept_with(socket, FLAGS) {
            Ok(peer) => waiting.push_back(peer),
            Err(Errno::AGAIN) => {}
            // There are no descriptors to spare, and the socket stays readable.
            Err(_) => std::thread::sleep(SWEEP / 10),
        }
        waiting.retain(|peer| serve(peer, maps) == Err(Errno::AGAIN));
        if waiting.len() > MAX_WAITING {
            waiting.pop_front();
        }
        if swept.elapsed() >= SWEEP {
            maps.instruct_recorders(|_, _| true);
            swept = Instant::now();
        }
    }
}

fn serve(peer: &OwnedFd, maps: &Maps) -> Result<(), Errno> {
    let mut request = Request::zeroed();
    let (_, len) = net::recv(peer, bytemuck::bytes_of_mut(&mut request), RecvFlags::TRUNC)?;
    // A process that has given up waiting has closed its end, and would seem to have a recorder.
    if len != size_of::<Request>() || net::recv(peer, &mut [0], RecvFlags::PEEK) != Err(Errno::AGAIN) {
        return Ok(());
    }
    let credentials = socket_peercred(peer)?;
    let pid = credentials.pid.as_raw_pid() as u32;
    // By now the pid may be another user's, or run a set-uid program.
    let is_fit = || {
        (credentials.uid.is_root() || process::has_only_user(pid, credentials.uid.as_raw()))
            && process::has_our_clock(pid)
    };
    let connected = maps.connect_recorder(pid, request, is_fit);
    let descriptors = connected.as_ref().map(|memory| {
        Vec::from_iter(
            [memory.as_fd()]
                .into_iter()
                .chain(maps.recorders.bulletin.descriptors(credentials.uid.is_root())),
        )
    });
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let answer = match &descriptors {
        Ok(descriptors) => {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
            reply::ACCEPTED
        }
        Err(Refusal::ForNow) => reply::NOT_NOW,
        Err(Refusal::ForGood) => reply::REFUSED,
    };
    // If this fails, the process is left to the probes.
    let _ = net::sendmsg(peer, &[IoSlice::new(&[answer])], &mut control, SendFlags::NOSIGNAL);
    Ok(())
}
