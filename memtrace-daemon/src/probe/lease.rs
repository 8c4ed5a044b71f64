//! Learning that a probed file is about to be overwritten.
//!
//! A uprobe belongs to an inode and an offset. If `cp` put other code there, the next process to map the file would get
//! a breakpoint in the middle of an instruction. A lease holds the writer's `open` until the probes are off.

use std::{fs::File, os::fd::AsRawFd};

use crate::linux::file::{Descriptor, path_of};

/// The crate `libc` has it only for some targets.
const F_SETSIG: i32 = 10;

/// Held until it is dropped.
pub struct Lease(Descriptor);

impl Lease {
    /// `None` if the file system has no leases, or the file is open for writing. This can block.
    pub fn take(file: &File) -> Option<Self> {
        let metadata = file.metadata().ok()?;
        let lease = Self(Descriptor::new(File::open(path_of(file)).ok()?, &metadata));
        // The default is SIGIO, which would end the daemon. This one is ignored.
        (lease.control(F_SETSIG, libc::SIGURG) == 0 && lease.control(libc::F_SETLEASE, libc::F_RDLCK) == 0)
            .then_some(lease)
    }

    fn control(&self, command: i32, argument: i32) -> i32 {
        // SAFETY: each of these commands takes a number.
        unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) }
    }

    /// Whether somebody wants to write, or has tried to.
    pub fn is_wanted(&self) -> bool {
        self.control(libc::F_GETLEASE, 0) != libc::F_RDLCK
    }
}

impl Drop for Lease {
    /// Closing the descriptor would end it too, but that is left to another thread.
    fn drop(&mut self) {
        self.control(libc::F_SETLEASE, libc::F_UNLCK);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use super::*;

    #[test]
    fn a_writer_waits_until_the_lease_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("library");
        fs::write(&path, "old").unwrap();
        // Another test's fork can have the descriptor that wrote it, until its exec.
        let lease = (0..100_000).find_map(|_| Lease::take(&File::open(&path).unwrap())).unwrap();
        assert!(!lease.is_wanted());

        thread::scope(|scope| {
            let writer = scope.spawn(|| fs::write(&path, "new").unwrap());
            while !lease.is_wanted() && !writer.is_finished() {
                thread::yield_now();
            }
            assert_eq!(fs::read_to_string(&path).unwrap(), "old");
            drop(lease);
        });
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
    }
}
