//! Exiting while some of our open files are on a file system that has stalled.
//!
//! The kernel flushes each file of a process that exits, and on FUSE no signal ends that wait. Until then the process
//! can't be reaped, and its eBPF programs stay loaded. So the files are left to another process, which shares our table of
//! descriptors: only the last one to exit flushes them.

use std::{
    fs,
    os::fd::{AsFd, BorrowedFd, RawFd},
    sync::mpsc,
};

use hashbrown::HashMap;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::{
    fs::{AtFlags, FileType, StatxFlags, fstatfs, makedev, statx},
    process::{PidfdFlags, getpid, pidfd_open},
};

use super::pool::{self, Group, Item, Priority, Subject};

fn borrow(descriptor: RawFd) -> BorrowedFd<'static> {
    // SAFETY: it is only examined. If another thread closes it meanwhile, that fails or tells of another file.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

/// The device of a regular file, as the kernel remembers it without asking the file's server.
fn device_of(descriptor: RawFd) -> Option<u64> {
    let found =
        statx(borrow(descriptor), "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)
            .ok()?;
    FileType::from_raw_mode(found.stx_mode.into())
        .is_file()
        .then(|| makedev(found.stx_dev_major, found.stx_dev_minor))
}

/// Our descriptors on file systems that don't answer, in order.
fn stalled_descriptors() -> Vec<RawFd> {
    let mut by_device = HashMap::<_, Vec<RawFd>>::new();
    let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for descriptor in open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        device_of(descriptor)
            .into_iter()
            .for_each(|device| by_device.entry(device).or_default().push(descriptor));
    }
    let ask = |(device, descriptors): (u64, Vec<RawFd>)| {
        let (reply, answer) = mpsc::channel();
        let first = descriptors[0];
        let subject = Subject { group: Group::Device(device), item: Item::Any };
        pool::post(
            subject,
            Priority::Normal,
            move || _ = fstatfs(borrow(first)),
            move |done| _ = reply.send(done),
        );
        (answer, descriptors)
    };
    let asked: Vec<_> = by_device.into_iter().map(ask).collect();
    let unanswered = asked.into_iter().filter(|(answer, _)| answer.recv() != Ok(Ok(())));
    let mut stalled: Vec<_> = unanswered.flat_map(|(_, descriptors)| descriptors).collect();
    stalled.sort_unstable();
    stalled
}

/// To be called just before the daemon exits. It does nothing unless a file system has stalled.
pub fn leave_stalled_files_behind() {
    let stalled = stalled_descriptors();
    let Some(daemon) = pidfd_open(getpid(), PidfdFlags::empty()).ok().filter(|_| !stalled.is_empty()) else {
        return;
    };
    tracing::warn!("a file system does not answer. A process stays behind until it does, to close its files");
    // SAFETY: this is a fork that shares the descriptors. The child only makes plain system calls, and never returns.
    unsafe {
        if libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) == 0 {
            while poll(&mut [PollFd::new(daemon.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).is_err() {}
            // The others go first, since nothing is released while a flush hangs.
            let mut first = 0;
            for descriptor in stalled.iter().map(|&it| it as u32).chain([u32::MAX]) {
                if first < descriptor {
                    libc::syscall(libc::SYS_close_range, first, descriptor - 1, 0);
                }
                first = descriptor.saturating_add(1);
            }
            libc::_exit(0);
        }
    }
    // The child uses it, and would lose it too if we closed it.
    std::mem::forget(daemon);
}
