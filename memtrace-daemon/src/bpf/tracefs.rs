//! Defining uprobes in tracefs. Only probes that are defined there can be inherited by children.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsRawFd, OwnedFd},
};

use procfs::process::Process;
use rustix::{
    fs::{Access, Mode, OFlags, access, open, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};

const GROUP_PREFIX: &str = "memtrace_";

pub struct Tracefs {
    root: OwnedFd,
    /// Names this daemon by pid and start time, so that a later one can tell that it is gone.
    group: String,
}

fn group_of(pid: i32) -> Option<String> {
    Some(format!("{GROUP_PREFIX}{pid}_{}", Process::new(pid).ok()?.stat().ok()?.starttime))
}

/// The system's tracefs or, if that is missing or read-only, a mount of our own, which is attached nowhere and goes when we do.
fn find_root() -> io::Result<OwnedFd> {
    if access("/sys/kernel/tracing/uprobe_events", Access::WRITE_OK).is_ok() {
        return Ok(open("/sys/kernel/tracing", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    }
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

impl Tracefs {
    /// Also removes the definitions that killed daemons have left.
    pub fn open() -> io::Result<Self> {
        let group =
            group_of(std::process::id() as i32).ok_or_else(|| io::Error::other("/proc is not mounted"))?;
        let tracefs = Self { root: find_root()?, group };
        for line in tracefs.read("uprobe_events")?.lines() {
            if let Some((group, event)) =
                line.get(2..).and_then(|line| line.split(' ').next()?.split_once('/'))
                && let Some(pid) =
                    group.strip_prefix(GROUP_PREFIX).and_then(|rest| rest.split('_').next()?.parse().ok())
                && group_of(pid).as_deref() != Some(group)
            {
                // An event has a line for each site, and goes at the first.
                let _ = tracefs.command(&format!("-:{group}/{event}"));
            }
        }
        Ok(tracefs)
    }

    fn read(&self, path: &str) -> io::Result<String> {
        let mut bytes = Vec::new();
        File::from(openat(&self.root, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
            .read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn command(&self, line: &str) -> io::Result<()> {
        // Never with O_TRUNC, which would remove everybody's probes.
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC;
        File::from(openat(&self.root, "uprobe_events", flags, Mode::empty())?)
            .write_all(format!("{line}\n").as_bytes())
    }

    /// Adds a site to the event `name`. Naming the file by its descriptor covers other mount namespaces, deleted
    /// files and paths with spaces.
    pub fn add_site(&self, name: &str, on_return: bool, file: &File, offset: u64) -> io::Result<()> {
        let kind = if on_return { 'r' } else { 'p' };
        self.command(&format!("{kind}:{}/{name} /proc/self/fd/{}:{offset:#x}", self.group, file.as_raw_fd()))
    }

    /// The number by which perf knows the event.
    pub fn id(&self, name: &str) -> io::Result<u64> {
        self.id_in(&self.group, name)
    }

    /// The same for an event of any group, such as one of the kernel's tracepoints.
    pub fn id_in(&self, group: &str, name: &str) -> io::Result<u64> {
        self.read(&format!("events/{group}/{name}/id"))?.trim().parse().map_err(io::Error::other)
    }

    /// Fails while a perf event of it is open.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        self.command(&format!("-:{}/{name}", self.group))
    }
}
