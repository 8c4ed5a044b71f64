//! A process's connection to the daemon. A forked child makes its own, and keeps nothing of its parent's.

use core::{
    cell::UnsafeCell,
    ffi::c_void,
    mem::MaybeUninit,
    ptr::null_mut,
    sync::atomic::{
        AtomicBool, AtomicPtr, AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
    time::Duration,
};

use memtrace_common::recorder::{Bulletin, Counters, Padded, RINGS, Request, Shared, reply};
use rustix::{
    fd::OwnedFd,
    io::{Errno, IoSliceMut, retry_on_intr},
    mm::{self, Advice, MapFlags, ProtFlags},
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketAddrUnix,
        SocketFlags, SocketType,
        sockopt::{Timeout, set_socket_timeout},
    },
    process::{Resource, getrlimit},
};

use crate::{bypass, clock, environment::Environment, sandbox, thread};

/// How long a process waits for the daemon's answer. Only a few can be waiting for a daemon that is stopped, since its
/// socket has a short queue.
const PATIENCE: Duration = Duration::from_millis(100);

/// If the daemon is busy, the process asks again after this many calls, and then after twice as many.
const FIRST_PAUSE: u64 = 1000;

/// Under a lower `ulimit -v`, the program might miss what the recorder maps.
const MIN_ADDRESS_SPACE: u64 = 8 << 30;

/// The memory that a connected process doesn't share. A fork leaves the child's all zero.
#[repr(C)]
pub struct Connection {
    shared: AtomicPtr<Shared>,
    /// Tells it from the connections of the process's ancestors.
    pub serial: AtomicU64,
    /// The [`Shared::state`] that has been acted on.
    pub known_state: AtomicU32,
    /// While it has not connected: how many more calls are left to the probes.
    pause: AtomicU64,
    attempts: AtomicU32,
}

/// See [`Connection`].
#[repr(C)]
struct Private<T> {
    connection: Connection,
    tables: Tables<T>,
}

/// What the threads need for their stacks.
#[repr(C, align(128))]
pub struct Tables<T> {
    /// See `stamp`.
    pub alone: Padded,
    /// A bit for each ring that a thread has.
    pub taken: [AtomicU64; RINGS / 64],
    /// A direct-mapped cache of the ids that the daemon has been sent.
    pub sent: [AtomicU64; 1 << 16],
    /// For the thread that has each ring.
    pub scratch: [UnsafeCell<MaybeUninit<T>>; RINGS],
}

/// What the process was told when it started, before it could change its environment.
struct Address {
    socket: SocketAddrUnix,
    filters: u32,
}

/// Stands in until the private memory is mapped.
// SAFETY: all its fields can be zero.
static UNMAPPED: Connection = unsafe { core::mem::zeroed() };
static CURRENT: AtomicPtr<Connection> = AtomicPtr::new((&raw const UNMAPPED).cast_mut());
static BULLETIN: AtomicPtr<Bulletin> = AtomicPtr::new(null_mut());
static COUNTERS: AtomicPtr<Counters> = AtomicPtr::new(null_mut());
static WANTS_OBJECTS: AtomicBool = AtomicBool::new(false);
static mut ADDRESS: Option<Address> = None;

/// Whether `--python-objects` was given.
pub fn wants_objects() -> bool {
    WANTS_OBJECTS.load(Relaxed)
}

/// A connection that has been made.
#[derive(Clone, Copy)]
pub struct Link {
    pub connection: &'static Connection,
    pub shared: *mut Shared,
}

impl Link {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        // SAFETY: it is never unmapped.
        let connection = unsafe { &*CURRENT.load(Acquire) };
        let shared = connection.shared.load(Acquire);
        (!shared.is_null()).then_some(Self { connection, shared })
    }

    #[inline(always)]
    pub fn shared(self) -> &'static Shared {
        // SAFETY: it stays mapped. The rings are written through the pointer.
        unsafe { &*self.shared }
    }

    #[inline(always)]
    pub fn bulletin(self) -> &'static Bulletin {
        // SAFETY: it is mapped before there is a link.
        unsafe { &*BULLETIN.load(Relaxed) }
    }

    #[inline(always)]
    pub fn counters(self) -> Option<&'static Counters> {
        // SAFETY: they stay mapped.
        unsafe { COUNTERS.load(Relaxed).as_ref() }
    }

    /// `T` must be the type that [`connect`] was given.
    #[inline(always)]
    pub fn tables<T>(self) -> &'static Tables<T> {
        // SAFETY: a link's connection is the start of the private memory.
        unsafe { &(*CURRENT.load(Relaxed).cast::<Private<T>>()).tables }
    }

    /// Leaves all further calls to the probes.
    pub fn close(self) {
        self.connection.pause.store(u64::MAX, Relaxed);
        self.connection.shared.store(null_mut(), Release);
    }
}

enum Failure {
    ForGood,
    ForNow,
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        if matches!(error, Errno::AGAIN | Errno::MFILE) { Self::ForNow } else { Self::ForGood }
    }
}

/// Connects if it is time to try. Each thread is to have a `T` with its ring.
#[cold]
pub fn connect<T>() -> Option<Link> {
    // SAFETY: it is never unmapped.
    let current = || unsafe { &*CURRENT.load(Acquire) };
    let pause = &current().pause;
    // Whoever sets it to the highest value has the turn, and those who come meanwhile use the probes.
    let left =
        pause.fetch_update(Acquire, Relaxed, |left| (left != u64::MAX).then_some(left.wrapping_sub(1)));
    (left == Ok(0)).then_some(())?;
    match try_connect::<T>() {
        Ok(shared) => {
            static LAST_SERIAL: AtomicU64 = AtomicU64::new(0);
            current().serial.store(LAST_SERIAL.fetch_add(1, Relaxed) + 1, Relaxed);
            current().shared.store(shared, Release);
        }
        Err(Failure::ForNow) => {
            let attempts = current().attempts.fetch_add(1, Relaxed);
            current().pause.store(FIRST_PAUSE << attempts.min(32), Release);
        }
        Err(Failure::ForGood) => {}
    }
    Link::current()
}

fn try_connect<T>() -> Result<*mut Shared, Failure> {
    let address = address().ok_or(Failure::ForGood)?;
    let is_possible = sandbox::allows_connecting(address.filters)
        && getrlimit(Resource::As).current.is_none_or(|limit| limit >= MIN_ADDRESS_SPACE)
        && clock::find().and_then(|()| thread::prepare()).and_then(|()| bypass::prepare()).is_some();
    if !is_possible {
        return Err(Failure::ForGood);
    }
    if core::ptr::eq(CURRENT.load(Relaxed), &UNMAPPED) {
        let private =
            map::<Private<T>>(None, ProtFlags::WRITE, Advice::LinuxWipeOnFork)?.cast::<Connection>();
        // SAFETY: it has just been mapped.
        unsafe { (*private).pause.store(u64::MAX, Relaxed) };
        CURRENT.store(private, Release);
    }
    let (shared, bulletin, counters) = ask(&address.socket)?;
    if BULLETIN.load(Relaxed).is_null() {
        BULLETIN.store(map(Some(&bulletin), ProtFlags::empty(), Advice::Normal)?, Relaxed);
        if let Some(Ok(counters)) = counters.map(|file| map(Some(&file), ProtFlags::empty(), Advice::Normal))
        {
            COUNTERS.store(counters, Relaxed);
        }
    }
    Ok(map(Some(&shared), ProtFlags::WRITE, Advice::LinuxDontFork)?)
}

fn address() -> Option<&'static Address> {
    let place = &raw mut ADDRESS;
    // SAFETY: only the thread that has the turn gets here.
    let address = unsafe { &mut *place };
    if address.is_none() {
        let settings = Environment::own()?.settings()?;
        let mut path = [0; 108];
        path.get_mut(..settings.socket.len())?.copy_from_slice(settings.socket);
        let socket = SocketAddrUnix::new(core::ffi::CStr::from_bytes_until_nul(&path).ok()?).ok()?;
        WANTS_OBJECTS.store(settings.objects, Relaxed);
        *address = Some(Address { socket, filters: settings.filters });
    }
    address.as_ref()
}

fn map<T>(file: Option<&OwnedFd>, protection: ProtFlags, at_fork: Advice) -> Result<*mut T, Errno> {
    let len = size_of::<T>();
    let protection = protection | ProtFlags::READ;
    // SAFETY: it is a new mapping.
    unsafe {
        let start: *mut c_void = match file {
            Some(file) => mm::mmap(null_mut(), len, protection, MapFlags::SHARED, file, 0)?,
            None => mm::mmap_anonymous(null_mut(), len, protection, MapFlags::PRIVATE | MapFlags::NORESERVE)?,
        };
        // Little of it is ever touched.
        for advice in [Advice::LinuxDontDump, Advice::LinuxNoHugepage] {
            let _ = mm::madvise(start, len, advice);
        }
        mm::madvise(start, len, at_fork).inspect_err(|_| _ = mm::munmap(start, len))?;
        Ok(start.cast())
    }
}

/// Returns the descriptors of the shared memory, the bulletin and, if it may have them, the counters of samples.
fn ask(address: &SocketAddrUnix) -> Result<(OwnedFd, OwnedFd, Option<OwnedFd>), Failure> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    net::connect(&socket, address)?;
    let request = Request { mark_offset: thread::mark_offset(), objects: wants_objects().into() };
    net::send(&socket, bytemuck::bytes_of(&request), SendFlags::NOSIGNAL)?;
    rustix::io::ioctl_fionbio(&socket, false)?;

    let mut answer = [reply::REFUSED];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let deadline = Duration::from_nanos(clock::now()) + PATIENCE;
    retry_on_intr(|| {
        let left = deadline.checked_sub(Duration::from_nanos(clock::now())).ok_or(Errno::AGAIN)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(left))?;
        net::recvmsg(&socket, &mut [IoSliceMut::new(&mut answer)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    match (answer[0], control.drain().next()) {
        (reply::ACCEPTED, Some(RecvAncillaryMessage::ScmRights(mut descriptors))) => {
            let (shared, bulletin) = descriptors.next().zip(descriptors.next()).ok_or(Failure::ForNow)?;
            Ok((shared, bulletin, descriptors.next()))
        }
        (reply::NOT_NOW, _) => Err(Failure::ForNow),
        _ => Err(Failure::ForGood),
    }
}
